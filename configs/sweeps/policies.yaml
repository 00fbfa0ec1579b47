# Which policy cures staleness when there is no momentum? `full` is affordable only at a small K.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  queue.size: {value: 16384}
  method.momentum: {value: 0}
  variant:
    values:
      - refresh.policy=none
      - refresh.policy=moments
      - refresh.policy=oldest
      - refresh.policy=hardest
      - refresh.policy=transport refresh.budget=256
      - refresh.policy=transport refresh.budget=32
      - refresh.policy=none queue.size=1024
      - refresh.policy=full queue.size=1024
  seed: {values: [0, 1, 2]}
