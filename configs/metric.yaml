# Metric learning from published weights, scored on unseen classes: moco train metric data.root=DIR
data: {name: folder, test_classes: 0.5}
augment: {crop: 0.35, flip: 0.5, jitter: 0}
# No head, so that the exported backbone gives the very features that were trained and scored.
model: {backbone: resnet18, pretrained: true, freeze_statistics: true, head: none, bn_group: 16}
method: {name: proxy, temperature: 0.08, margin: 0.1}
train:
  epochs: 10
  batch_size: 32
  optimizer: lamb
  lr: 0.1  # of the class vectors, which start at random and so learn alone at first
  head_steps: 10
  backbone_lr: 2.5e-4
  warmup_epochs: 0.3
  weight_decay: 0.01
eval: {metrics: [retrieval], during: 2}
