# The defaults of facebookresearch/moco-v3's main_lincls.py. The probe takes this for --config mocov3-defaults.
epochs: 90
batch_size: 1024
lr: 0.1
scale_lr: true
cos: true
weight_decay: 0
fit: crop
