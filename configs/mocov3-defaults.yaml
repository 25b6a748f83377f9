# The defaults of facebookresearch/moco-v3's main_moco.py. With this, its command lines mean what they mean there.
method: v3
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
moco_t: 1.0
crop_min: 0.08
fit: crop
