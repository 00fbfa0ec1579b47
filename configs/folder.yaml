# Your own images: moco train folder data.root=DIR [train.minutes=5]
# What is `auto` follows the data and the length of the run, by the rules in docs/training.md.
if_pretrained: adapt  # the settings below would wreck published weights
data: {name: folder}
augment:
  crop: auto
  flip: 0.5
  jitter: 1  # at 0.8, colour alone would match the queries that it skips to their keys
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2
  blur: auto
  strength: auto
model: {backbone: resnet18, hidden: 512, small_stem: auto, whiten: auto, zero_gains: auto}
method: {name: moco, loss: auto, temperature: auto, momentum: auto}
queue: {size: auto}
train:
  epochs: 100
  batch_size: auto
  optimizer: auto
  lr: 0.06
  muon_lr: auto
  muon_decay: auto
  warmup_epochs: auto
eval: {metrics: [knn], knn_k: 20, gallery: 50000, during: auto}
