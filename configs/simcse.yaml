# Unsupervised SimCSE: a sentence's two views differ by dropout alone. moco train simcse data.root=DIR_OR_FILE
data: {name: sentences, max_tokens: 32}
model: {backbone: distilbert/distilbert-base-uncased, pretrained: true, head: none}
method: {name: pairs, temperature: 0.05}
train: {epochs: 1, batch_size: 64, optimizer: adamw, lr: 5e-5, weight_decay: 0}
eval: {metrics: [spearman], during: 0}
