format: 2
seed: 0
out: run
data:
  name: digits
  root: null
  limit: 128
  held_out: test
  train_names:
  - train
  - training
  validation_names:
  - val
  - valid
  - validation
  - dev
  test_names:
  - test
  - testing
  split_by: column
  shared_columns: []
  suffixes: null
  band_axis: null
  rgb: false
  size: null
  stream: null
  workers: null
  bad_files: stop
  mean: null
  std: null
  range: null
  centre_crop: null
  squash: null
  interpolation: null
  max_tokens: 64
  prompted: false
  min_score: null
  prompt: '{}'
  window: 256
  channels: null
  numbered_header: null
  decimal: null
  empty_rows: stop
  ids: numbers
columns:
  text: text
  second: second
  negative: negative
  score: score
  head: head
  tail: tail
  label: label
  name: name
  description: description
  image: image
  caption: caption
  split: split
  user: userId
  item: movieId
  rating: rating
  time: timestamp
  order: null
augment:
  views: standard
  crop: 0.6
  aspect: null
  flip: 0.5
  flip_vertical: 0.0
  turn: 0.0
  jitter: 1.0
  brightness: 0.4
  contrast: 0.4
  saturation: 0.0
  hue: 0.0
  grey: 0.0
  grey_first: false
  blur: 0.5
  blur_second: null
  solarise: 0.0
  shift: 0.5
  mask: 0.2
  noise: 0.1
model:
  backbone: convnet16
  text_backbone: distilbert/distilbert-base-uncased
  pretrained: false
  weights: null
  small_stem: false
  freeze_patches: false
  zero_gains: true
  pooling: auto
  dim: 16
  head: linear
  hidden: 256
  head_layers: 2
  head_norm: false
  predictor_norm: false
  bn_group: 8
method:
  name: moco
  loss: null
  temperature: 0.2
  momentum: 1.0
  symmetric: false
  similarity: cosine
  age_decay: 1.0
  loss_scale: 1.0
  margin: 0.3
  slope: 0.5
  closeness: 0.1
queue:
  kind: fifo
  size: 80
  init: empty
  mask_same_id: true
  delay: 0
  sample: null
negatives:
  strategy: all
  count: null
  skip: 0
  mask_same_label: false
  max_similarity: null
  positive_margin: null
staleness:
  every: 1
  groups: 8
refresh:
  policy: transport
  every: 1
  budget: 16
  ridge: 0.01
continual:
  tasks: null
  shots: 5
  exemplars: 3
train:
  epochs: 30
  steps: 6
  batch_size: 32
  optimizer: sgd
  lr: 0.06
  weight_decay: 0.0005
  schedule: cosine
  warmup_epochs: 0.0
  warmup_from: 0.0
  cosine_to: 0.0
  device: cpu
  precision: fp32
  graph: auto
  compile: false
  log_every: 1
  checkpoint_every: 500
eval:
  metrics:
  - knn
  during: 0
  layer: backbone
  knn_k: 20
  knn_temperature: 0.1
  gallery: null
  probe: auto
wandb:
  mode: auto
  project: moco
  entity: null
  group: null
  tags: []
