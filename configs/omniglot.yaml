# Metric learning from scratch on small grey images, scored on unseen classes: moco train omniglot data.root=FILE
data: {name: folder}
augment: {crop: 1, jitter: 0, degrees: 10, translate: 0.07, zoom: 0.12, shear: 8}
model: {backbone: convnet16_flat, head: none, bn_group: 64}
method: {name: proxy, temperature: 0.08, margin: 0.1}
train: {epochs: 8, batch_size: 64, optimizer: muon, lr: 0.015, muon_lr: 0.04, muon_decay: 0.03, warmup_epochs: 0.2}
eval: {metrics: [retrieval], during: 2}
