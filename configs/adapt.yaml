# Published weights, trained further on your own images: moco train adapt data.root=DIR
data: {name: folder}
# No grey and no hue shift: the weights already know what colours mean.
augment: {crop: 0.5, flip: 0.5, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.0, grey: 0.0}
model: {backbone: resnet18, pretrained: true, freeze_statistics: true, hidden: 512}
method: {name: moco, temperature: 0.2, momentum: 0.99}
queue: {size: 1024}
train:
  epochs: 10
  batch_size: 64
  optimizer: lamb  # its rates are shares of each tensor's norm, and so suit weights of any size
  lr: 1e-2
  backbone_lr: 8e-4
  head_steps: 30
  warmup_epochs: 0.5
  clip: 1
  weight_decay: 0.01
eval: {metrics: [knn], knn_k: 20, gallery: 50000}
