# SimCLR as in its repository (about 91% with a linear probe). The rate is batch / 256.
# Its code sums the losses of both directions, which is twice their mean.
data: {name: cifar10}
augment: {crop: 0.08, flip: 0.5, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, grey: 0.2}
model: {backbone: resnet18, small_stem: true, dim: 128, hidden: 512, head_layers: 3, head_norm: true, bn_group: null}
method: {name: simclr, temperature: 0.5, loss_scale: 2}
train: {epochs: 1000, batch_size: 512, optimizer: lars, lr: 2, weight_decay: 1e-4, warmup_epochs: 10}
eval: {metrics: [knn], knn_k: 200, during: 9}
