# Eight tasks of ten relations, with five shots after the first. Add refresh.policy=… to refresh the bank.
recipe: fewrel_cpl
continual: {tasks: 8, shots: 5, exemplars: 3}
train: {epochs: 3, schedule: constant, lr: 5e-5}
staleness: {every: 25, groups: 2}
