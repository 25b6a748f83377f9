"""The feed alone: views on one core against Pillow's, and `embed` and the probe against what the decoders deliver."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.rivals import pillow_view
from benchmarks.training import link_tree
from common import dist, hardware
from common.options import Given
from moco import api
from moco.commands.encoder import Asked
from moco.commands.table import EncoderOptions
from moco.images.decode import Decoder
from moco.images.pixels import PixelStore
from moco.kernels.views import Canvas, render
from moco.methods.method import augmentation
from moco.methods.table import QueueOptions
from moco.samples.layouts import read_samples
from moco.samples.layouts.pytorch import from_torch


def speed_of(work: Callable[[], object], items: int, repeats: int = 5) -> float:
    """The median, after a run to warm up."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        hardware.synchronize(dist.device())
        seconds.append(time.perf_counter() - start)
    return items / statistics.median(seconds[1:])


def compare_views(photos: Path, size: int, count: int) -> None:
    """MoCo v2's views of decoded images: the photos themselves at 224 px, and thumbnails of them at 32."""
    source, decoder = read_samples(photos).source, Decoder()
    pictures = [Image.fromarray(decoder.load(source, index % len(source))) for index in range(count)]
    pictures = [picture.resize((size, size)) if size == 32 else picture for picture in pictures]
    images = PixelStore(from_torch(pictures).source, decoder, torch.device("cpu"), 1).load(np.arange(count)).images
    options, view = QueueOptions(aug_plus=True), pillow_view(size)
    canvas = Canvas(size, options.mean, options.std, torch.device("cpu"), memory_format=torch.channels_last)
    ours = speed_of(
        lambda: render(images, augmentation(options).draw((0,), np.arange(count), images.sizes, size), canvas),
        count,
    )
    theirs = speed_of(lambda: torch.stack([view(picture) for picture in pictures]), count)
    print(
        f"views at {size:3} px on one core: {ours:8,.0f} a second, Pillow {theirs:6,.0f}: {ours / theirs:.2f} times",
        flush=True,
    )


def compare_with_decoders(photos: Path, count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(hardware.cores_for(dist.placement())) as pool:
        tree = link_tree(photos, Path(scratch, "images"), count)
        load = partial(Decoder().load, read_samples(tree).source)
        decoders = speed_of(lambda: sum(pool.map(lambda index: len(load(index)), range(count))), count, 1)
        asked = Asked.of(EncoderOptions, Given({"checkpoint": "random", "data": str(tree), "keep_features": 0}))
        with asked.open() as (backbone, extractor, _):
            embed = speed_of(lambda: extractor.extract(backbone, np.arange(count), "embedding"), count, 1)
        probe = api.lincls(
            "random", tree, epochs=1, keep_decoded=0, keep_features=0, knn_images=0, output_dir=Path(scratch, "probe")
        )
    for name, speed in (("decoders alone", decoders), ("embed", embed), ("probe", probe["images_per_second"])):
        print(f"{name:<15}{speed:8,.0f} images/s {speed / decoders:6.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument(
        "--images",
        type=int,
        default=25_600 * torch.cuda.is_available(),
        help="for ResNet-50's embed and probe; 0 skips them",
    )
    args = parser.parse_args()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    compare_views(args.photos, 32, 512)
    compare_views(args.photos, 224, 128)
    torch.set_num_threads(threads)
    if args.images:
        compare_with_decoders(args.photos, args.images)


if __name__ == "__main__":
    main()
