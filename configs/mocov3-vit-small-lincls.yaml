# MoCo v3's linear probe for ViT-S. The rate is the published 3, times 1024 / 256.
epochs: 90
batch_size: 1024
lr: 12
cos: true
fit: crop
