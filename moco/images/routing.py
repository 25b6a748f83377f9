"""Where a command's images are decoded, kept and rendered: chosen from the device and the data, and logged."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from common import dist, hardware
from common.log import log_row
from common.text import counted
from moco.config.options import InputOptions
from moco.images.decode import Decoder
from moco.images.feed import Feed
from moco.images.gpu_jpeg import GpuJpeg
from moco.images.pixels import PixelStore
from moco.kernels.bands import as_colours
from moco.kernels.choose import choose_render
from moco.kernels.views import Canvas
from moco.samples.data import Data

_FEW_THREADS = 6  # for one GPU. A core decodes about 800 ImageNet JPEGs a second, and an H100 trains on over 4,000
_MOST_THREADS = 32  # for one rank, unless -j says otherwise


@contextmanager
def open_feed(
    data: Data,
    options: InputOptions,
    *,
    reused: bool = True,
    quiet: bool = False,
    parts: int = 1,
    sizes: Collection[int] = (),
) -> Iterator[Feed]:
    """`reused` says that the images are needed more than once, so that keeping them decoded pays.

    A training batch is decoded and rendered in this many `parts`, with views of these `sizes`.
    """
    device, place = dist.device(), dist.placement()
    precision = hardware.choose_precision(options.precision, device)
    dtype, layout = hardware.DTYPES[precision], hardware.memory_format(device, precision)
    decoder = data.decoder(options)
    canvas = replace(canvas_for(options, decoder), device=device, dtype=dtype, memory_format=layout)
    # The kernels are compiled for each size, and so checked for each.
    choices = [
        choose_render(replace(as_colours(canvas), size=size), options.fast_path) for size in {canvas.size, *sizes}
    ]
    renderer = min(choices, key=lambda choice: choice.is_fast)
    home = device if renderer.is_fast else torch.device("cpu")
    cores = hardware.cores_for(place)
    threads = max(1, min(cores, _MOST_THREADS if options.workers is None else options.workers // place.local_size))
    resident = reused and data.survey.mean_bytes(decoder) * len(data.samples.source) <= options.keep_decoded * 2**20

    decoding, gpu_jpeg = f"on {counted(threads, 'CPU thread')}", None
    if options.decode == "gpu" or (
        options.decode == "auto" and home.type == "cuda" and threads < _FEW_THREADS and not resident
    ):
        candidate = GpuJpeg(decoder, home)
        reason = candidate.why_not() if home.type == "cuda" else "it needs the Triton views on a CUDA device"
        gpu_jpeg = None if reason else candidate
        decoding += f" (no nvJPEG: {reason})" if reason else ", and ordinary JPEGs with nvJPEG"
        if threads < min(cores, _FEW_THREADS):
            decoding += "; there are cores for a higher -j"
    if resident:
        decoding += f", once, and kept on {home.type}"
    if not quiet:
        _describe_devices(precision, canvas)
        log_row("views", f"{renderer.description}; decoded {decoding}")

    store = PixelStore(data.samples.source, decoder, home, threads, gpu_jpeg)
    with closing(Feed(store, renderer.function, canvas, options.centre_crop, parts)) as feed:
        if resident:
            store.keep_resident()
        yield feed


def canvas_for(options: InputOptions, decoder: Decoder) -> Canvas:
    """On the CPU, in float32."""
    facts = {"has_bands": decoder.channels is not None, "is_deep": decoder.dtype.itemsize > 1}
    return Canvas(options.image_size, options.mean, options.std, torch.device("cpu"), **facts)  # type: ignore[arg-type]


def _describe_devices(precision: str, canvas: Canvas) -> None:
    place, device = dist.placement(), canvas.device
    launcher = "" if place.launcher in ("none", "spawn") else f", started by {place.launcher}"
    threads = f", {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else ""
    layout = ", channels-last" if canvas.memory_format == torch.channels_last else ""
    machine = f"{hardware.describe(device)}{threads}"
    log_row("devices", f"{place.world_size} x {device.type} ({machine}){launcher}; {precision}{layout}")
