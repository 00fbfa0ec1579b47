# Plain MoCo on your own images, with every setting fixed: the control of `folder`, and a base for studies.
if_pretrained: adapt
data: {name: folder}
augment: {crop: 0.2, flip: 0.5, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, grey: 0.2}
model: {backbone: resnet18, hidden: 512}
method: {name: moco, temperature: 0.2, momentum: 0.99}
queue: {size: 4096}
train: {epochs: 100, batch_size: 256, lr: 0.06}
eval: {metrics: [knn], knn_k: 20, gallery: 50000}
