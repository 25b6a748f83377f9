# SCE (arXiv 2111.14585) with ResNet-50 on ImageNet, for 100 epochs. On one GPU, add --micro-batches 16.
# Published: 72.1 top-1 with --config mocov3-lincls; 72.7 with --epochs 200 --lr 0.3.
method: sce
arch: resnet50
epochs: 100
batch_size: 4096
optimizer: lars
lr: 0.6
weight_decay: 1e-6
warmup_epochs: 10
cos: true
projector: [2048, 2048]
moco_dim: 256
moco_mlp_dim: 4096
moco_k: 65536
moco_m: 0.99
moco_m_cos: true
moco_t: 0.1
key_t: 0.07
soft_share: 0.5
symmetric: true
crop_min: 0.2
fit: crop
