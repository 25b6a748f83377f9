# SCE with four more crops, for 200 epochs. On one GPU, add --micro-batches 16.
# Published: 75.4 top-1 with --config mocov3-lincls.
method: sce
arch: resnet50
epochs: 200
batch_size: 4096
optimizer: lars
lr: 0.3
weight_decay: 1e-6
warmup_epochs: 10
cos: true
projector: [4096, 4096]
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
extra_crops: [192, 160, 128, 96]
extra_areas: [0.172, 0.86, 0.143, 0.715, 0.114, 0.571, 0.086, 0.429]
fit: crop
