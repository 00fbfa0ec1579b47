# Can transport stand in for momentum?
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  queue.size: {value: 16384}
  method.momentum: {values: [0, 0.9, 0.99, 0.999]}
  refresh.budget: {value: 256}
  refresh.policy: {values: [none, transport]}
  seed: {values: [0, 1, 2]}
