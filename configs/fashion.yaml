# Fashion-MNIST on a four-layer network: small enough to sweep on a laptop.
data: {name: fashion-mnist}
augment: {crop: 0.4, flip: 0.5, brightness: 0.4, contrast: 0.4}
model: {backbone: convnet16, dim: 128, bn_group: 32}
method: {name: moco, temperature: 0.2, momentum: 0.99}
queue: {size: 4096}
train: {epochs: 10, batch_size: 256, lr: 0.06}
eval: {metrics: [knn], knn_k: 200, during: 2}
