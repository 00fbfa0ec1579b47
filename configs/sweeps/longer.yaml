# Is a longer run of the folder recipe never worse, on a few thousand images? Add data.root=DIR.
method: grid
metric: {name: knn, goal: maximize}
command: ["${env}", "${interpreter}", -m, moco, train, "${args}"]
parameters:
  model.backbone: {value: convnet16}
  data.held_out: {value: test}
  data.limit: {value: 5000}
  eval.during: {value: 0}
  seed: {values: [0, 1, 2]}
  variant:
    values:
      - recipe=folder train.epochs=2
      - recipe=folder train.epochs=8
      - recipe=folder train.epochs=32
      - recipe=folder train.epochs=128
      - recipe=folder_plain train.epochs=200
