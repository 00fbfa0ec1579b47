# Where does a store pay, with labels? No store, a stale one, momentum and transport. Add data.root=FILE.
method: grid
metric: {name: recall_at_1, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: omniglot_xbm}
  data.held_out: {value: test}
  train.epochs: {value: 1}
  eval.during: {value: 0}
  method.momentum: {value: 0}
  queue.from_step: {value: 0}
  refresh.budget: {value: 32}
  queue.size: {values: [256, 1024, 4096]}
  # At eight times the batch, the learning rate grows by √8, and the momentum is raised to the power 8.
  variant:
    values:
      - negatives.strategy=batch queue.size=256
      - refresh.policy=none
      - method.momentum=0.99
      - refresh.policy=transport
      - train.batch_size=128 train.lr=8e-3 negatives.strategy=batch queue.size=256
      - train.batch_size=128 train.lr=8e-3 refresh.policy=none
      - train.batch_size=128 train.lr=8e-3 method.momentum=0.92
      - train.batch_size=128 train.lr=8e-3 refresh.policy=transport
  seed: {values: [0, 1, 2]}
