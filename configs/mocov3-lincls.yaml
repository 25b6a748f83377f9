# MoCo v3's linear probe for ResNet-50. The rate is the published 0.1, times 1024 / 256.
epochs: 90
batch_size: 1024
lr: 0.4
cos: true
fit: crop
