# MoCo v3 on ViT-B (published: 76.7%; 73.2% for moco_v3_vit_small). The rate is 1.5e-4 × batch / 256.
recipe: imagenet_v3
augment: {crop: 0.08}
model: {backbone: moco_v3_vit_base, head_layers: 3, predictor_norm: true, freeze_patches: true}
method: {temperature: 0.2}
train: {epochs: 300, optimizer: adamw, lr: 2.4e-3, weight_decay: 0.1, warmup_epochs: 40}
