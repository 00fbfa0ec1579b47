# SupCon as published (96.0% with a linear probe). Its code multiplies the loss by 0.1 / 0.07.
data: {name: cifar10}
augment: {crop: 0.2, flip: 0.5, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, grey: 0.2}
model: {backbone: resnet50, small_stem: true, zero_gains: false, dim: 128, hidden: 2048, bn_group: null}
method: {name: supcon, temperature: 0.1, momentum: 0, loss_scale: 1.4285714}
negatives: {strategy: batch}
train: {epochs: 1000, batch_size: 1024, lr: 0.5, weight_decay: 1e-4, warmup_epochs: 10, warmup_from: 0.02, cosine_to: 0.001}
eval: {metrics: [knn], knn_k: 200, during: 9}
