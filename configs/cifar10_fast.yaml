# Muon, soft targets and a key that is only cropped and flipped. Tuned by time on a CPU: see docs/studies.md.
recipe: cifar10_plain
augment: {strength: [1, 0], grow_from: 0.75}
method: {loss: sce, temperature: 0.07, momentum: 0.9}
train: {epochs: 4, batch_size: 256, lr: 0.06, optimizer: muon, muon_lr: 0.05, muon_decay: 0.03, weight_decay: 5e-4}
