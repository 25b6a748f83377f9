# MoCo v2 (arXiv 2003.04297) on ImageNet: v1 with the first four changed.
# Published: 67.5 top-1 with --config lincls.
mlp: true
moco_t: 0.2
aug_plus: true
cos: true
lr: 0.03
fit: crop
