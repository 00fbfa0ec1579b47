# The negatives alone: 200 for each query, with and without those of its own class.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  negatives.count: {value: 200}
  negatives.strategy: {values: [random, batch, mined]}
  negatives.mask_same_label: {values: [false, true]}
  seed: {values: [0, 1, 2]}
