# The linear probe of MoCo v1 and v2 on ImageNet, at the published rate instead of a sweep.
epochs: 100
batch_size: 256
lr: 30
schedule: [60, 80]
weight_decay: 0
fit: crop
