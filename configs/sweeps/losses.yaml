# The loss alone: each pair sees the same number of negatives.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  variant:
    values:
      - method.name=moco negatives.strategy=random negatives.count=510
      - method.name=simclr
      - method.name=supcon queue.size=512
      - method.name=cpl queue.size=512
  seed: {values: [0, 1, 2]}
