# The loss against the number of negatives. Each loss draws the same number from about 500 candidates.
# NT-Xent sends gradient through both views, so InfoNCE also runs in its symmetric form, halved to the same scale.
# CPL's logits are steeper, so it also runs at the temperature of its own recipe.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  queue.size: {value: 512}
  negatives.strategy: {value: random}
  negatives.count: {values: [16, 400]}
  variant:
    values:
      - method.name=moco
      - method.name=moco method.symmetric=true method.loss_scale=0.5
      - method.name=simclr
      - method.name=supcon
      - method.name=cpl
      - method.name=cpl method.temperature=0.5
  seed: {values: [0, 1, 2]}
