# How much does the temperature matter?
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  method.temperature: {values: [0.05, 0.1, 0.2, 0.5]}
  seed: {values: [0, 1, 2]}
