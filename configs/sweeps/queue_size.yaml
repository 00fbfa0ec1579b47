# What does K buy?
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  queue.size: {values: [256, 1024, 4096, 16384, 65536]}
  seed: {values: [0, 1, 2]}
