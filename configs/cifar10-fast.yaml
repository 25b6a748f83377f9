# The cifar10 recipe's network, in 30 epochs instead of 200. docs/results.md has the reasons, and the limits.
arch: resnet18
stem: small
image_size: 32
centre_crop: 1.0
mean: [0.4914, 0.4822, 0.4465]
std: [0.2023, 0.1994, 0.2010]
method: v3
predictor: false
epochs: 30  # both views are queries, so an epoch costs twice the cifar10 recipe's
batch_size: 256
optimizer: muon
lr: 0.01
weight_decay: 0.05
warmup_epochs: 2
cos: true
moco_dim: 256
moco_mlp_dim: 512
moco_m: 0.9
moco_m_cos: true
moco_t: 0.2
crop_min: 0.25
blur: false
knn_freq: 5
save_freq: 10
