"""Where a command's images are decoded, kept and rendered: chosen from the device and the data, and logged."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from common import dist, hardware
from common.log import log_row
from common.text import counted
from moco.config.options import InputOptions
from moco.config.resolve import Settings
from moco.config.spec import EncoderSpec
from moco.images.decode import Decoder
from moco.images.feed import Feed
from moco.images.gpu_jpeg import GpuJpeg
from moco.images.pixels import PixelStore
from moco.images.source import Source
from moco.kernels.bands import as_colours
from moco.kernels.choose import choose_render
from moco.kernels.views import Canvas

_FEW_THREADS = 6  # for one GPU. A core decodes about 800 ImageNet JPEGs a second, and an H100 trains on over 4,000
_MOST_THREADS = 32  # for one rank, unless -j says otherwise


@contextmanager
def open_feed(
    source: Source,
    decoder: Decoder,
    settings: Settings[InputOptions],
    *,
    resident: bool = False,
    quiet: bool = False,
    parts: int = 1,
    sizes: Collection[int] = (),
) -> Iterator[Feed]:
    """`resident` images are decoded once, and kept.

    A training batch is decoded and rendered in this many `parts`, with views of these `sizes`.
    """
    options = settings.options
    device, place = dist.device(), dist.placement()
    precision = hardware.choose_precision(options.precision, device)
    dtype, layout = hardware.DTYPES[precision], hardware.memory_format(device, precision)
    canvas = replace(canvas_for(settings.spec, decoder), device=device, dtype=dtype, memory_format=layout)
    # The kernels are compiled for each size, and so checked for each.
    choices = [
        choose_render(replace(as_colours(canvas), size=size), options.fast_path) for size in {canvas.size, *sizes}
    ]
    renderer = min(choices, key=lambda choice: choice.is_fast)
    home = device if renderer.is_fast else torch.device("cpu")
    cores = hardware.cores_for(place)
    threads = max(1, min(cores, _MOST_THREADS if options.workers is None else options.workers // place.local_size))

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

    store = PixelStore(source, decoder, home, threads, gpu_jpeg)
    with closing(Feed(store, renderer.function, canvas, settings.spec, parts)) as feed:
        if resident:
            store.keep_resident()
        yield feed


def canvas_for(spec: EncoderSpec, decoder: Decoder) -> Canvas:
    """On the CPU, in float32."""
    has_bands, is_deep = decoder.channels is not None, decoder.dtype.itemsize > 1
    black, span = decoder.black_and_span
    mean = tuple(black + span * value for value in spec.mean)
    std = tuple(span * value for value in spec.std)
    return Canvas(
        spec.image_size,
        mean,
        std,
        torch.device("cpu"),
        has_bands=has_bands,
        is_deep=is_deep,
        is_bgr=spec.bgr and not has_bands,
    )


def _describe_devices(precision: str, canvas: Canvas) -> None:
    place, device = dist.placement(), canvas.device
    launcher = "" if place.launcher in ("none", "spawn") else f", started by {place.launcher}"
    threads = f", {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else ""
    layout = ", channels-last" if canvas.memory_format == torch.channels_last else ""
    machine = f"{hardware.describe(device)}{threads}"
    log_row("devices", f"{place.world_size} x {device.type} ({machine}){launcher}; {precision}{layout}")
