# MoCo v3 on a ResNet-50 as published for 100 epochs (68.9% with a linear probe). The rate is 0.6 × batch / 256.
data: {name: folder, size: 224}
augment: {crop: 0.2, flip: 0.5, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, grey: 0.2,
          blur: 1, blur_second: 0.1, solarise: 0.2}
model: {backbone: resnet50, dim: 256, hidden: 4096, head_norm: true, bn_group: null}
method: {name: moco_v3, temperature: 1, momentum: 0.99}
train: {epochs: 100, batch_size: 4096, optimizer: lars, lr: 9.6, weight_decay: 1e-6, warmup_epochs: 10}
eval: {metrics: [knn], knn_k: 200, during: 9}
