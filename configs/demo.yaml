# A few minutes at most on a laptop's CPU, for the Fashion-MNIST images that come with the package: `moco demo`.
arch: convnet
image_size: 28
centre_crop: 1.0
mean: [0.286, 0.286, 0.286]
std: [0.353, 0.353, 0.353]
epochs: 24
batch_size: 128
lr: 0.06
cos: true
weight_decay: 5e-4
moco_k: 1024
moco_m: 0.99
moco_t: 0.1
mlp: true
aug_plus: true
symmetric: true
crop_min: 0.5
blur: false
mask_own_keys: true
print_freq: 39
knn_k: 20
