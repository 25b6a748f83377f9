"""Contact sheets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.utils import make_grid

from moco.config.options import InputOptions
from moco.data.dataset import NO_LABEL, Dataset, sample
from moco.data.decode import Pixels, as_picture
from moco.data.feed import Feed, TrainingFeed
from moco.data.order import Order
from moco.data.pixels import PixelStore, table_of
from moco.data.views import ViewPlan, centre_crops
from moco.evaluate.features import Features
from moco.evaluate.knn import nearest
from moco.kernels.bands import composite, render_any
from moco.kernels.views import Canvas, Images, render

_PAIRS, _COLUMNS = 16, 8
_TILE, _PREVIEW, _LOADED_AT_ONCE = 72, 128, 128
_AGREES, _DIFFERS = (40, 170, 90), (220, 50, 50)


def to_bytes(views: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Undo the normalisation, and make RGB of bands."""
    scale, shift = (torch.tensor(values).view(-1, 1, 1) for values in (std, mean))
    return (255 * composite(views.float().cpu() * scale + shift)).round().clamp(0, 255).byte()


def sheet(pictures: Tensor, columns: int, padding: int = 2) -> NDArray[np.uint8]:
    return make_grid(pictures, columns, padding, pad_value=255).permute(1, 2, 0).contiguous().numpy()


def pair_sheet(feed: TrainingFeed, order: Order, plans: Sequence[ViewPlan], options: InputOptions) -> NDArray[np.uint8]:
    """The two views of each image of the first batch, side by side and at one size."""
    (batch,) = feed.training(order, range(1), [replace(plan, shuffled=False) for plan in plans])
    views = [F.interpolate(view[:_PAIRS].float(), batch.views[0].shape[2:]) for view in batch.views]
    return sheet(to_bytes(torch.stack(views, 1).flatten(0, 1), options.mean, options.std), _COLUMNS)


def view_sheet(feed: Feed, dataset: Dataset, order: Order, plans: Sequence[ViewPlan]) -> Image.Image:
    """Each image of a batch under its name: the whole of it, and then its views as the first epoch has them."""
    plain, mean, std = [replace(plan, shuffled=False) for plan in plans], feed.canvas.mean, feed.canvas.std
    (batch,) = feed.training(order, range(1), plain)
    images = batch.indices[:_PAIRS]
    views = [to_bytes(view[:_PAIRS], mean, std) for view in batch.views]
    cell = ((_PREVIEW + 4) * (1 + len(views)) + 20, _PREVIEW + 24)
    columns = max(1, 1300 // cell[0])
    page = Image.new("RGB", (cell[0] * columns, cell[1] * -(-len(images) // columns)), "white")
    for number, index in enumerate(images.tolist()):
        left, top = cell[0] * (number % columns), cell[1] * (number // columns)
        whole = _whole(feed.store.decoder.load(dataset.source, index))
        shown = [whole, *(Image.fromarray(view[number].permute(1, 2, 0).contiguous().numpy()) for view in views)]
        for place, picture in enumerate(shown):
            page.paste(
                ImageOps.pad(picture, (_PREVIEW, _PREVIEW), color="white"), (left + place * (_PREVIEW + 4), top + 16)
            )
        name = ascii(dataset.source.name(index))[1:-1]  # the built-in font has no other letters
        ImageDraw.Draw(page).text((left, top + 2), name[-(cell[0] // 6) :], fill="black")
    return page


def _whole(pixels: Pixels) -> Image.Image:
    colours = composite(torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None])[0].permute(1, 2, 0)
    return as_picture(colours.round().numpy().astype(pixels.dtype))


def thumbnails(store: PixelStore, indices: NDArray[np.int64], size: int) -> Tensor:
    """[n, 3, size, size] bytes."""
    parts, channels = [], store.decoder.channels or 3
    canvas = Canvas(size, (0,) * channels, (1,) * channels, torch.device("cpu"), has_bands=channels != 3)
    for start in range(0, len(indices), _LOADED_AT_ONCE):
        images = store.load(indices[start : start + _LOADED_AT_ONCE]).images
        if images.pixels.is_cuda:  # only these images' pixels, for the store may hold a whole data set
            stored = channels + -channels % 3
            spans = [images.pixels[offset : offset + stored * h * w] for offset, h, w in images.table.tolist()]
            images = Images(torch.cat(spans).cpu(), table_of(images.sizes.tolist(), channels=channels))
        views = render_any(render, images, centre_crops(images.sizes, size, 1.0), canvas)
        parts.append(to_bytes(views, canvas.mean, canvas.std))
    return torch.cat(parts)


def neighbour_sheet(features: Features, dataset: Dataset, store: PixelStore, queries: int, k: int) -> NDArray[np.uint8]:
    """A row for each query: itself, a gap, and its nearest others. Where there are labels, a bar says if they agree."""
    chosen = sample(np.arange(len(features.indices)), queries, "queries")
    found = torch.cat(
        [rows for _, rows in nearest(features[chosen].values, features.values, min(k + 1, len(features.indices)))]
    )
    rows = [
        [query, *[row for row in near if row != query][: len(near) - 1]]
        for query, near in zip(chosen, found.tolist(), strict=True)
    ]
    indices = features.indices[np.array(rows)]
    tiles = thumbnails(store, indices.flatten(), _TILE)
    if dataset.labelled is not None:
        labels = dataset.labels[indices]
        colours = torch.tensor([_DIFFERS, _AGREES], dtype=torch.uint8)[torch.from_numpy(labels == labels[:, :1]).long()]
        colours[torch.from_numpy((labels == NO_LABEL) | (labels[:, :1] == NO_LABEL))] = colours[:, 0] = 255
        tiles = torch.cat([tiles, colours.view(-1, 3, 1, 1).expand(-1, 3, 4, _TILE)], 2)
    return np.insert(sheet(tiles, indices.shape[1]), [_TILE + 2] * 10, 255, axis=1)
