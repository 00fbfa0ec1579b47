data: {name: cifar10}
augment: {crop: 0.2, flip: 0.5, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, grey: 0.2, strength: [1, 0]}
model: {backbone: convnet16, dim: 128, bn_group: 32}
method: {name: moco, loss: sce, temperature: 0.1, momentum: 0.97}
queue: {size: 4096}
train: {epochs: 4, batch_size: 256, optimizer: muon, lr: 0.06, muon_lr: 0.03}
eval: {metrics: [knn], knn_k: 200, during: 2}
