# Relations between two entities, with SupCon against a labelled bank. moco train fewrel_supcon data.root=DIR
data: {name: relations, max_tokens: 32}
model: {backbone: sentence-transformers/all-MiniLM-L6-v2, pretrained: true, head: none}
method: {name: supcon, temperature: 0.1}
queue: {kind: bank}
train: {epochs: 1, batch_size: 32, optimizer: adamw, lr: 1e-4, weight_decay: 0}
eval: {metrics: [prototype], during: 0}
staleness: {every: 100}
