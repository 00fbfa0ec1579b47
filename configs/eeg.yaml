# Recordings in class folders, a row for each instant and a column for each channel. moco train eeg data.root=DIR
data: {name: series, window: 256}
augment: {shift: 1, mask: 0.2, noise: 0.05}
model: {backbone: convnet1d}
method: {name: moco, temperature: 0.2, momentum: 0.99}
queue: {size: 1024}
train: {epochs: 20, batch_size: 128, lr: 0.06}
eval: {metrics: [knn], knn_k: 20}
