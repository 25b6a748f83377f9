"""The networks: backbones, their heads, and BatchNorm in groups."""
