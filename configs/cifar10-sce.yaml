# SCE's recipe for CIFAR-10 (arXiv 2111.14585).
method: sce
arch: resnet18
stem: small
image_size: 32
centre_crop: 1.0
mean: [0.4914, 0.4822, 0.4465]
std: [0.2023, 0.1994, 0.2010]
epochs: 200
batch_size: 256
bn_groups: 8
lr: 0.06
weight_decay: 5e-4
warmup_epochs: 5
cos: true
projector: [512]
predictor: false
moco_dim: 128
moco_k: 4096
moco_m: 0.99
moco_t: 0.1
key_t: 0.05
soft_share: 0.5
aug_plus: true
weak_keys: true
crop_min: 0.2
save_freq: 50  # on a GPU, an epoch takes hardly longer than a save
