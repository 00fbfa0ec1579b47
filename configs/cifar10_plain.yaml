# MoCo with SGD and InfoNCE on a four-layer network: the control of cifar10_fast, tuned for as long.
data: {name: cifar10}
augment: {crop: 0.5, flip: 0.5, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, grey: 0.2}
model: {backbone: convnet16, dim: 128, bn_group: 32}
method: {name: moco, temperature: 0.1, momentum: 0.99}
queue: {size: 1024}
train: {epochs: 16, batch_size: 128, lr: 0.08, weight_decay: 1e-3, warmup_epochs: 0.2}
eval: {metrics: [knn], knn_k: 200, during: 2}
