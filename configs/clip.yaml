# An image tower and a text tower. moco train clip data.root=DIR, with a table of image, caption and split.
data: {name: captions, max_tokens: 24}
augment: {crop: 0.8, jitter: 0}
model: {backbone: resnet18, pretrained: true, text_backbone: sentence-transformers/all-MiniLM-L6-v2, head: linear}
method: {name: clip, temperature: 0.07}
train: {epochs: 3, batch_size: 64, optimizer: adamw, lr: 3e-4, weight_decay: 0.1, warmup_epochs: 0.3}
eval: {metrics: [recall_at_10], layer: head, during: 2}
