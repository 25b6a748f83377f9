# MoCo v3 (arXiv 2104.02057) with ResNet-50 on ImageNet, for 100 epochs. On one GPU, add --micro-batches 16.
# Published: 68.9 top-1 with --config mocov3-lincls.
method: v3
arch: resnet50
epochs: 100
batch_size: 4096
optimizer: lars
lr: 0.6
weight_decay: 1e-6
warmup_epochs: 10
cos: true
moco_dim: 256
moco_mlp_dim: 4096
moco_m: 0.99
moco_m_cos: true
moco_t: 1.0
crop_min: 0.2
fit: crop
