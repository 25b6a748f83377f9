# MoCo v3 (arXiv 2104.02057) with ViT-B/16 on ImageNet. On one GPU, add --micro-batches 16.
# Published: 76.7 top-1 with --config mocov3-vit-small-lincls, which serves both.
method: v3
arch: vit_base
stop_grad_conv1: true
epochs: 300
batch_size: 4096
optimizer: adamw
lr: 1.5e-4
weight_decay: 0.1
warmup_epochs: 40
cos: true
moco_dim: 256
moco_mlp_dim: 4096
moco_m: 0.99
moco_m_cos: true
moco_t: 0.2
crop_min: 0.08
fit: crop
