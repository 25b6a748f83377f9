# MoCo v2 (arXiv 2003.04297) on ImageNet: these four changes to v1.
# Published: 67.5 top-1 with --config lincls.
mlp: true
moco_t: 0.2
aug_plus: true
cos: true
