# The published CIFAR-10 demo of MoCo (82.6% kNN). Add method.symmetric=true for its second form (85.3%).
data: {name: cifar10}
augment: {crop: 0.08, flip: 0.5, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, grey: 0.2}
model: {backbone: resnet18, small_stem: true, zero_gains: false, head: linear, dim: 128, bn_group: 64}
method: {name: moco, temperature: 0.1, momentum: 0.99}
queue: {size: 4096, init: random, mask_same_id: false}
train: {epochs: 200, batch_size: 512, lr: 0.06, weight_decay: 5e-4, schedule: cosine_epoch}
eval: {metrics: [knn], knn_k: 200, layer: head, during: 9}
