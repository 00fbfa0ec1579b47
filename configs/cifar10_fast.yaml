# Muon, soft targets and a key that is only cropped and flipped. Tuned for short runs by time on a CPU.
# A long run with such views can learn a colour shortcut. The folder recipe follows the length of the run.
recipe: cifar10_plain
augment: {strength: [1, 0], grow_from: 0.75}
method: {loss: sce, temperature: 0.07, momentum: 0.9}
train: {epochs: 4, batch_size: 256, lr: 0.06, optimizer: muon, muon_lr: 0.05, muon_decay: 0.03, weight_decay: 5e-4}
