# `folder` with the settings of cifar10_fast: far ahead in short runs. docs/studies.md says where it was checked.
recipe: folder
if_pretrained: adapt
augment: {crop: 0.5, strength: [1, 0], grow_from: 0.75}
method: {loss: sce, temperature: 0.07, momentum: 0.9}
queue: {size: 1024}
train: {optimizer: muon, muon_lr: 0.05, muon_decay: 0.03, warmup_epochs: 0.2}
