# Metric learning from scratch on small grey images, scored on unseen classes: moco train omniglot data.root=FILE
data: {name: folder}
augment: {crop: 1, jitter: 0, degrees: 15, translate: 0.1, zoom: 0.15, shear: 10}
model: {backbone: convnet16_flat, head: none, bn_group: 64}
method: {name: proxy, temperature: 0.08, margin: 0.1}
train: {epochs: 12, batch_size: 128, optimizer: muon, lr: 0.06, muon_lr: 0.04, muon_decay: 0.03, warmup_epochs: 0.3}
eval: {metrics: [retrieval], during: 2}
