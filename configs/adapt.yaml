# The best encoder for your images: DINOv2, downloaded, with its last blocks trained on them and a metric after it.
# With -a resnet18, or another convnet, that network learns from DINOv2 as its teacher. The rest is derived.
auto: true
adapt: true
