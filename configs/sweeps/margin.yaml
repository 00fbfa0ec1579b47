# How much does CPL's margin matter, and does that depend on the temperature?
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  recipe: {value: fashion}
  data.held_out: {value: test}
  train.epochs: {value: 3}
  eval.during: {value: 0}
  method.name: {value: cpl}
  queue.size: {value: 512}
  method.margin: {values: [0.1, 0.3, 0.5, 0.7]}
  method.temperature: {values: [0.2, 0.5]}
  seed: {values: [0, 1, 2]}
