"""Running parts of a ViT over chosen images, or over one fixed view of each."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from moco.evaluate.features import Extractor, Features
from moco.images.feed import FixedView


class _Calling(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function  # type: ignore[method-assign]


def run_on(
    images: NDArray[np.int64],
    function: Callable[[Tensor], Tensor],
    extractor: Extractor,
    label: str,
    view: FixedView | None = None,
) -> Features:
    """In the order of the images' numbers, without those that can't be read."""
    return replace(extractor, view=view).extract(_Calling(function), np.sort(images), label, compact=True)
