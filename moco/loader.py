"""Per-image transforms for code written against facebookresearch/moco. Our own runs render views in `moco.images`."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image, ImageFilter


class TwoCropsTransform:
    """Makes an image's query and key: `[q, k]`, each from its own call of a random transform."""

    def __init__(self, base_transform: Callable[[Any], Any]) -> None:
        self.base_transform = base_transform

    def __call__(self, x: Any) -> list[Any]:
        return [self.base_transform(x) for _ in range(2)]


class GaussianBlur:
    """Blurs a Pillow image, with a standard deviation drawn evenly from the range `sigma`."""

    def __init__(self, sigma: Sequence[float] = (0.1, 2.0)) -> None:
        self.sigma = sigma

    def __call__(self, x: Image.Image) -> Image.Image:
        return x.filter(ImageFilter.GaussianBlur(random.uniform(*self.sigma)))
