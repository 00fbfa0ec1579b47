# MoCo v1 as published (60.6% with a linear probe).
data: {name: folder, size: 224}
augment: {crop: 0.2, flip: 0.5, jitter: 1, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.4, grey: 0.2, grey_first: true}
model: {backbone: resnet50, zero_gains: false, head: linear, dim: 128, bn_group: 32}
method: {name: moco, temperature: 0.07, momentum: 0.999}
queue: {size: 65536, init: random, mask_same_id: false}
train: {epochs: 200, batch_size: 256, lr: 0.03, weight_decay: 1e-4, schedule: step, log_every: 50, checkpoint_every: 2500}
eval: {metrics: [knn], knn_k: 200, during: 9}
