"""Cut the demo's images from Fashion-MNIST: the first 500 training and 100 test images of each class.

apt-get install samples-fashion-mnist
python moco/demo/cut_fashion_mnist.py /usr/share/datasets/fashion-mnist moco/demo/fashion-mnist.npz
"""

import gzip
import sys
from pathlib import Path

import numpy as np

CLASSES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def cut(folder: Path, out: Path) -> None:
    arrays = {"classes": np.array(CLASSES)}
    for split, prefix, count in (("train", "train", 500), ("val", "t10k", 100)):
        images, labels = (
            np.frombuffer(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
            for name, header in (("images-idx3", 16), ("labels-idx1", 8))
        )
        kept = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(len(CLASSES))]))
        arrays[f"x_{split}"], arrays[f"y_{split}"] = images.reshape(-1, 28, 28)[kept], labels[kept]
    np.savez_compressed(out, allow_pickle=False, **arrays)


if __name__ == "__main__":
    cut(*map(Path, sys.argv[1:]))
