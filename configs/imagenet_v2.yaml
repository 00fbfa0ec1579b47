# MoCo v2 as published (67.5% with a linear probe).
recipe: imagenet_v1
augment: {jitter: 0.8, hue: 0.1, grey_first: false, blur: 0.5}
model: {head: mlp, hidden: 2048}
method: {temperature: 0.2}
train: {schedule: cosine_epoch}
