# Questions and the passages that answer them (docs/retrieval.md). moco train retrieval data.root=DIR_OR_FILE
data: {name: questions, max_tokens: 128}
model: {backbone: distilbert/distilbert-base-uncased, pretrained: true, head: none, bn_group: 64}
method: {name: pairs, temperature: 0.035, momentum: 0}
queue: {size: 16384}
negatives: {strategy: mined, fresh: true, count: 1, min_effect: 0.25}
staleness: {every: 200, groups: 4}
train: {epochs: 1, batch_size: 64, optimizer: adamw, lr: 5e-5, weight_decay: 0, warmup_epochs: 0.1}
eval: {metrics: [recall_at_10], layer: head, during: 0}
