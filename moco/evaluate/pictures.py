"""Contact sheets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from torchvision.utils import make_grid

from common import seeded
from common.console import as_text
from moco.config.options import InputOptions
from moco.config.spec import PAD, EncoderSpec
from moco.evaluate.features import Features
from moco.evaluate.knn import nearest
from moco.images.decode import Decoder, Pixels
from moco.images.feed import Feed, TrainingFeed
from moco.images.order import Order
from moco.images.pixels import PixelStore, table_of
from moco.images.views import ViewPlan, fitted
from moco.kernels.bands import composite, render_any
from moco.kernels.views import Canvas, Images, render
from moco.samples.table import Samples

_PAIRS, _COLUMNS = 16, 8
_TILE, _PREVIEW, _LOADED_AT_ONCE = 112, 128, 128
_LINE, _WIDE = 13, 256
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
    views = [view.flip(1) if options.bgr and not options.channels else view for view in views]
    return sheet(to_bytes(torch.stack(views, 1).flatten(0, 1), options.mean, options.std), _COLUMNS)


def view_sheet(feed: Feed, samples: Samples, order: Order, plans: Sequence[ViewPlan]) -> Image.Image:
    """Each image of a batch under its name: the whole of it, and then its views as the first epoch has them."""
    plain = [replace(plan, shuffled=False) for plan in plans]
    (batch,) = feed.training(order, range(1), plain)
    images = batch.indices[:_PAIRS]
    views = [_shown(view[:_PAIRS], feed.canvas, feed.store.decoder) for view in batch.views]
    cell = ((_PREVIEW + 4) * (1 + len(views)) + 20, _PREVIEW + 24)
    columns = max(1, 1300 // cell[0])
    page = Image.new("RGB", (cell[0] * columns, cell[1] * -(-len(images) // columns)), "white")
    for number, index in enumerate(images.tolist()):
        left, top = cell[0] * (number % columns), cell[1] * (number // columns)
        whole = _whole(feed.store.decoder.load(samples.source, index), feed.store.decoder)
        shown = [whole, *(Image.fromarray(view[number].permute(1, 2, 0).contiguous().numpy()) for view in views)]
        for place, picture in enumerate(shown):
            page.paste(
                ImageOps.pad(picture, (_PREVIEW, _PREVIEW), color="white"), (left + place * (_PREVIEW + 4), top + 16)
            )
        name = _printable(samples.source.name(index))
        ImageDraw.Draw(page).text((left, top + 2), name[-(cell[0] // 7) :], "black", _font())
    return page


def _shown(views: Tensor, canvas: Canvas, decoder: Decoder) -> Tensor:
    black, span = decoder.black_and_span
    views = views.flip(1) if canvas.is_bgr else views
    return to_bytes(views, [(mean - black) / span for mean in canvas.mean], [std / span for std in canvas.std])


def _whole(pixels: Pixels, decoder: Decoder) -> Image.Image:
    colours = composite(torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None])[0].permute(1, 2, 0)
    return decoder.picture(colours.round().numpy().astype(pixels.dtype))


def thumbnails(store: PixelStore, indices: NDArray[np.int64], size: int) -> Tensor:
    """[n, 3, size, size] bytes, with all of each image."""
    parts, channels = [], store.decoder.channels or 3
    canvas = Canvas(size, (0,) * channels, (1,) * channels, torch.device("cpu"), has_bands=channels != 3)
    for start in range(0, len(indices), _LOADED_AT_ONCE):
        images = store.load(indices[start : start + _LOADED_AT_ONCE]).images
        if images.pixels.is_cuda:  # only these images' pixels, for the store may hold a whole data set
            stored = channels + -channels % 3
            spans = [images.pixels[offset : offset + stored * h * w] for offset, h, w in images.table.tolist()]
            images = Images(torch.cat(spans).cpu(), table_of(images.sizes.tolist(), channels=channels))
        views = render_any(render, images, fitted(images.sizes, EncoderSpec(image_size=size, fit=PAD)), canvas)
        parts.append(_shown(views, canvas, store.decoder))
    return torch.cat(parts)


def captioned_sheet(
    store: PixelStore, indices: Sequence[int], captions: Sequence[Sequence[str]], columns: int
) -> NDArray[np.uint8]:
    return _captioned(thumbnails(store, np.array(indices), _TILE), captions, columns)


def _captioned(
    tiles: Tensor, captions: Sequence[Sequence[str]], columns: int, bars: Sequence[Any] = ()
) -> NDArray[np.uint8]:
    """A long line keeps its end, where a path has its name."""
    width, height, font = _TILE + 6, _TILE + 12 + _LINE * max(map(len, captions)), _font()
    page = Image.new("RGB", (width * min(columns, len(tiles)) + 6, height * -(-len(tiles) // columns) + 6), "white")
    draw = ImageDraw.Draw(page)
    for number, (tile, lines) in enumerate(zip(tiles, captions, strict=True)):
        left, top = 6 + width * (number % columns), 6 + height * (number // columns)
        page.paste(Image.fromarray(tile.permute(1, 2, 0).contiguous().numpy()), (left, top))
        if bars and bars[number]:
            draw.rectangle((left, top + _TILE, left + _TILE - 1, top + _TILE + 3), bars[number])
        for row, line in enumerate(_printable(line[-40:]) for line in lines):
            while font.getlength(line) > _TILE:
                line = f"\u2026{line[2:]}"
            draw.text((left, top + _TILE + 5 + row * _LINE), line, "black", font)
    return np.asarray(page)


def mask_sheet(
    rows: Sequence[tuple[str, Pixels, Any, Any]], names: Sequence[str], decoder: Decoder
) -> NDArray[np.uint8]:
    """Under each caption: the image, its true classes and the predicted ones. Then the key; black is not scored."""
    from matplotlib import colormaps

    twenty = np.array(colormaps["tab20"](np.arange(20), bytes=True)[:, :3]).reshape(10, 2, 3).swapaxes(0, 1)
    colours = np.vstack([np.resize(twenty, (len(names), 3)), np.zeros((1, 3), np.uint8)])
    strips = [
        _strip(caption, [_whole(pixels, decoder), *(Image.fromarray(colours[each]) for each in maps)])
        for caption, pixels, *maps in rows
    ]
    shown = np.setdiff1d(np.concatenate([np.unique(each) for _, _, *maps in rows for each in maps]), [-1])[:60]
    key = Image.new("RGB", (strips[0].shape[1], (_LINE + 3) * -(-len(shown) // 6) + 6), "white")
    for place, number in enumerate(shown.tolist()):
        left, top = 6 + place % 6 * (key.width // 6), 3 + place // 6 * (_LINE + 3)
        key.paste(tuple(colours[number].tolist()), (left, top, left + _LINE, top + _LINE))
        ImageDraw.Draw(key).text((left + _LINE + 4, top), _printable(names[number])[:18], "black", _font())
    return np.concatenate([*strips, np.asarray(key)])


def component_sheet(shown: Sequence[tuple[str, Pixels, Tensor]], decoder: Decoder) -> NDArray[np.uint8]:
    """Each image beside its patches, coloured by the three principal components of all of them."""
    x = torch.cat([patches.flatten(0, 1) for _, _, patches in shown]).cpu().nan_to_num()
    components = torch.linalg.svd(x - x.mean(0), full_matrices=False).U[:, :3]
    components = F.pad(components, (0, 3 - components.shape[1])) * len(x) ** 0.5
    colours = (128 + 56 * components).clamp(0, 255).byte().split([its[..., 0].numel() for _, _, its in shown])
    strips = []
    for (name, pixels, patches), its in zip(shown, colours, strict=True):
        picture = Image.fromarray(its.reshape(*patches.shape[:2], 3).contiguous().numpy())
        whole = _whole(pixels, decoder)
        strips.append(_strip(name, [whole, picture.resize(whole.size, Image.Resampling.NEAREST)], height=_WIDE))
    strips += [np.full_like(strips[0], 255)] * (len(strips) % 2)
    return np.concatenate([np.hstack(strips[start : start + 2]) for start in range(0, len(strips), 2)])


def _strip(caption: str, pictures: Sequence[Image.Image], height: int | None = None) -> NDArray[np.uint8]:
    """Pictures of one shape, side by side."""
    height = height or max(8, min(_WIDE, _WIDE * pictures[0].height // pictures[0].width))
    page = Image.new("RGB", ((_WIDE + 6) * len(pictures) + 6, height + _LINE + 9), "white")
    ImageDraw.Draw(page).text((6, 2), _printable(caption)[: page.width // 6], "black", _font())
    for place, picture in enumerate(pictures):
        factor = min(_WIDE / picture.width, height / picture.height)
        size = max(1, round(factor * picture.width)), max(1, round(factor * picture.height))
        how = Image.Resampling.NEAREST if place else Image.Resampling.BILINEAR
        page.paste(picture.resize(size, how), (6 + place * (_WIDE + 6), _LINE + 5))
    return np.asarray(page)


def _printable(text: str) -> str:
    return as_text(text.encode(errors="backslashreplace").decode())


@cache
def _font() -> ImageFont.FreeTypeFont:
    """Pillow's own has no letters beyond ASCII."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), _LINE - 3)


class Shown(NamedTuple):
    features: Features
    samples: Samples
    store: PixelStore


def spread_queries(bank: Shown, count: int) -> Shown:
    """One of each class, then a second of each, and so on."""
    shuffled = seeded.permutation(("queries",), len(bank.features.indices))
    labels = bank.samples.labels[bank.features.indices[shuffled]]
    by_class = labels.argsort(kind="stable")
    place_in_class = (np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class]))[by_class.argsort()]
    return bank._replace(features=bank.features[np.sort(shuffled[place_in_class.argsort(kind="stable")[:count]])])


def neighbour_sheet(queries: Shown, bank: Shown, k: int) -> NDArray[np.uint8]:
    """A row for each query: itself, and its nearest others. Where both have labels, a bar says if they agree."""
    is_own = queries.samples is bank.samples
    k = min(k, len(bank.features.indices) - is_own)
    cosines, rows = (
        torch.cat(parts)
        for parts in zip(*nearest(queries.features.pooled, bank.features.pooled, k + is_own), strict=True)
    )
    tiles, captions, bars = [], list[list[str]](), list[Any]()
    for query, its_cosines, its_rows in zip(
        queries.features.indices.tolist(), cosines.tolist(), rows.tolist(), strict=True
    ):
        pairs = zip(bank.features.indices[its_rows].tolist(), its_cosines, strict=True)
        near = [(index, cosine) for index, cosine in pairs if not (is_own and index == query)][:k]
        tiles.append(thumbnails(queries.store, np.array([query]), _TILE))
        tiles += [thumbnails(bank.store, np.array([index for index, _ in near]), _TILE)] if near else []
        wanted, labels = queries.samples.label_name(query), [bank.samples.label_name(index) for index, _ in near]
        captions.append([queries.samples.source.name(query), wanted, "query"])
        captions += [
            [bank.samples.source.name(i), label, f"{cosine:.3f}"]
            for (i, cosine), label in zip(near, labels, strict=True)
        ]
        bars += [None, *(label and wanted and (_AGREES if label == wanted else _DIFFERS) for label in labels)]
    return _captioned(torch.cat(tiles), captions, 1 + k, bars)
