recipe: fashion
model: {head_norm: true}
method: {name: moco_v3}
train: {lr: 0.15}
