# SimCLR as in its paper, for 100 epochs (64.4% with a linear probe). The rate is 0.3 × batch / 256.
# Its code sums the losses of both directions, which is twice their mean.
data: {name: folder, size: 224}
augment: {crop: 0.08, flip: 0.5, jitter: 0.8, brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, grey: 0.2, blur: 0.5}
model: {backbone: resnet50, dim: 128, hidden: 2048, head_norm: true, bn_group: null}
method: {name: simclr, temperature: 0.1, loss_scale: 2}
train: {epochs: 100, batch_size: 4096, optimizer: lars, lr: 4.8, weight_decay: 1e-6, warmup_epochs: 10}
eval: {metrics: [knn], knn_k: 200, during: 9}
