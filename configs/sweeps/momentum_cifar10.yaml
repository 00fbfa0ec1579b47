# Does transport stand in for momentum on CIFAR-10 too? Add data.root=DIR, with train/ and test/ class folders.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: folder_plain}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  model.backbone: {value: convnet16}
  queue.size: {value: 16384}
  method.momentum: {values: [0, 0.99]}
  refresh.budget: {value: 256}
  refresh.policy: {values: [none, transport]}
  seed: {values: [0, 1, 2]}
