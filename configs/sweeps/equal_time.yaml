# Does transport still match momentum when each gets the same time? The steps are 702 (3 epochs) scaled by throughput
# on two CPU cores. On other hardware, scale them by the `samples_per_second` in this sweep's results.csv.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  queue.size: {value: 16384}
  variant:
    values:
      - method.momentum=0.99
      - method.momentum=0 refresh.policy=transport refresh.budget=256 train.steps=557
      - method.momentum=0 refresh.policy=transport refresh.budget=32 train.steps=684
  seed: {values: [0, 1, 2]}
