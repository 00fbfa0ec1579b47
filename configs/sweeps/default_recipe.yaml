# What does each part of the folder recipe buy? Add data.root=DIR. The first variant is the recipe itself.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: folder}
  model.backbone: {value: convnet16}
  data.held_out: {value: validation}  # since the recipe was chosen by it
  data.limit: {value: 5000}
  train.epochs: {value: 10}
  eval.during: {value: 0}
  seed: {values: [0, 1, 2]}
  variant:
    values:
      - model.whiten=true
      - model.whiten=false
      - train.optimizer=sgd method.momentum=0.99
      - negatives.strategy=batch
      - method.loss=info_nce
      - augment.strength=[1,1]
      - train.batch_size=256
      - augment.grow_from=0.75
      - method.symmetric=true train.epochs=5
