# MoCo v1 (arXiv 1911.05722) on ImageNet. These are the defaults.
# Published: 60.8 top-1 with --config lincls.
arch: resnet50
epochs: 200
batch_size: 256
lr: 0.03
schedule: [120, 160]
weight_decay: 1e-4
moco_dim: 128
moco_k: 65536
moco_m: 0.999
moco_t: 0.07
fit: crop
