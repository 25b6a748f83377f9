"""6,000 of Fashion-MNIST's images, for `moco demo` and the tests."""

from pathlib import Path

DATA = Path(__file__).parent / "fashion-mnist.npz"
