# The recipe of MoCo's official CIFAR-10 demo.
# Published kNN: 32.0, 48.0, 61.4, 73.3, 78.1 and 82.6 at epochs 1, 10, 20, 50, 100 and 200; 85.3 with --symmetric.
arch: resnet18
stem: small
image_size: 32
centre_crop: 1.0
mean: [0.4914, 0.4822, 0.4465]
std: [0.2023, 0.1994, 0.2010]
epochs: 200
batch_size: 512
bn_groups: 8
lr: 0.06
cos: true
weight_decay: 5e-4
moco_k: 4096
moco_m: 0.99
moco_t: 0.1
aug_plus: true
crop_min: 0.08
blur: false
knn_features: head
save_freq: 50  # on a GPU, an epoch takes hardly longer than a save
