# The same with a batch of only 16, and a store in place of class vectors. Its controls: moco ablate omniglot_xbm
recipe: omniglot
model: {bn_group: 16}
method: {name: xbm, loss: supcon, temperature: 0.1, momentum: 0}
queue: {size: 2048, from_step: 400}
train: {epochs: 4, batch_size: 16, per_class: 2, optimizer: adamw, lr: 3e-3, weight_decay: 0.01, warmup_epochs: 0.1}
