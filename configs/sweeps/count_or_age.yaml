# Is the effect of K the number of negatives, or their age? All but the first have a mean age of about 32 steps.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  variant:
    values:
      - queue.size=256
      - queue.size=256 queue.delay=32
      - queue.size=16384 queue.sample=256
      - queue.size=16384
  seed: {values: [0, 1, 2]}
