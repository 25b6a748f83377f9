"""Patch features of whole images, each in its own shape, and of large ones tile by tile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from common import console, dist, hardware
from moco.config.spec import EncoderSpec
from moco.images.decode import Decoder, Pixels
from moco.images.pixels import alone
from moco.images.raw import UnreadableImage
from moco.images.routing import canvas_for
from moco.images.skipped import Skipped
from moco.kernels.bands import render_any
from moco.kernels.views import VIEW, Images, render
from moco.models.backbones import place
from moco.models.patches import WithPatches

_TILE, _MARGIN = 640, 0.1  # in the network's pixels; and the share of that by which a tile reaches into the next
_LARGEST_SIDE = 1536
_CLASSES_AT_ONCE = 16

Box = tuple[slice, slice]  # rows and columns of the image


class Tile(NamedTuple):
    patches: Tensor  # [h, w, width], over the box
    box: Box
    core: Box  # the part of the box that this tile answers for, counted from the box's corner


def scale_for(side: float, spec: EncoderSpec) -> float:
    """For images that are typically this large. They stay as they are, unless they are tiny or huge."""
    return round(min(max(side, spec.image_size), max(_LARGEST_SIDE, spec.image_size)) / side, 6)


@dataclass(frozen=True)
class Tiler:
    network: WithPatches
    spec: EncoderSpec
    decoder: Decoder
    precision: str
    scale: float  # of every image, so that things keep their size however large the image is

    @classmethod
    def of(cls, backbone: nn.Module, spec: EncoderSpec, decoder: Decoder, precision: str, scale: float) -> "Tiler":
        """From a backbone on the CPU, without its head."""
        network, precision = WithPatches(backbone.eval(), spec), hardware.choose_precision(precision, dist.device())
        place(network, precision)
        return cls(network, spec, replace(decoder, least_side=None), precision, scale)

    def pixels(self, skipped: Skipped, images: NDArray[np.int64], label: str) -> Iterator[list[tuple[int, Pixels]]]:
        """Round by round, this rank's image, if it has one that can be read. All ranks take equally many rounds."""
        with console.Progress(label, len(images), unit="image", visible=dist.rank() == 0) as progress:
            for start in range(0, len(images), dist.world_size()):
                dist.check_for_stop()
                some, mine = images[start : start + dist.world_size()].tolist(), []
                for image in some[dist.rank() :][:1]:
                    try:
                        mine = [(image, self.decoder.load(skipped.source, image))]
                    except UnreadableImage as error:
                        skipped.note({image: str(error)})
                skipped.announce()
                yield mine
                progress.advance(len(some))
        skipped.check()

    def tiles(self, pixels: Pixels) -> Iterator[Tile]:
        images = alone(pixels)
        for (rows, own_rows), (columns, own_columns) in product(*map(self._spans, pixels.shape[:2])):
            yield Tile(self._patches(images, (rows, columns), self.scale), (rows, columns), (own_rows, own_columns))

    def at_its_size(self, pixels: Pixels) -> Tensor:
        """The patches of the whole image in one piece, with its longer side as long as the weights' square."""
        height, width = pixels.shape[:2]
        return self._patches(
            alone(pixels), (slice(0, height), slice(0, width)), self.spec.image_size / max(height, width)
        )

    @torch.no_grad()
    def _patches(self, image: Images, box: Box, scale: float) -> Tensor:
        extent, step = [span.stop - span.start for span in box[::-1]], self.network.whole_step
        width, height = (step * math.ceil(max(1, round(side * scale)) / step) for side in extent)
        view = np.zeros(1, VIEW)
        view["box"], view["resized"] = [box[1].start, box[0].start, *extent], [width, height]
        x = render_any(render, image, view, replace(canvas_for(self.spec, self.decoder), size=height, width=width))
        x = x.to(dist.device(), memory_format=hardware.memory_format(dist.device(), self.precision))
        with hardware.autocast(dist.device(), self.precision):
            return self.network(x).patches[0].float()

    def classify(self, pixels: Pixels, weight: Tensor, bias: Tensor) -> NDArray[np.int16]:
        """Each pixel's class, from the patches' logits resized to the image."""
        classes = np.empty(pixels.shape[:2], np.int16)
        for patches, box, core in self.tiles(pixels):
            logits, size = F.linear(patches, weight.to(patches), bias.to(patches)).permute(2, 0, 1), classes[box].shape
            highest, best = logits.new_full(size, -torch.inf), logits.new_zeros(size, dtype=torch.long)
            for first in range(0, len(logits), _CLASSES_AT_ONCE):
                values, places = F.interpolate(logits[None, first:][:, :_CLASSES_AT_ONCE], size, mode="bilinear")[
                    0
                ].max(0)
                best = torch.where(values > highest, first + places, best)
                highest = torch.maximum(values, highest)
            classes[box][core] = best[core].cpu().numpy()
        return classes

    def _spans(self, length: int) -> Iterator[tuple[slice, slice]]:
        """Along one side: each tile's box, and its core."""
        side = (self.spec.image_size if self.network.is_fixed else max(_TILE, self.spec.image_size)) / self.scale
        count = 1 if length <= side else min(length, math.ceil(length / (side * (1 - 2 * _MARGIN))))
        for start, end in pairwise(length * number // count for number in range(count + 1)):
            first, last = max(0, start - round(_MARGIN * side)), min(length, end + round(_MARGIN * side))
            yield slice(first, last), slice(start - first, end - first)
