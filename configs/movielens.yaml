# User and item towers: a chosen item against items that users ignored. moco train movielens data.root=DIR
data: {name: interactions}
model: {backbone: embedding, head: none, dim: 64}
method: {name: pairs, temperature: 0.15}
negatives: {strategy: given}
train: {epochs: 5, batch_size: 512, optimizer: adamw, lr: 0.01, weight_decay: 0}
eval: {metrics: [recall_at_10], layer: head}
