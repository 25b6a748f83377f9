"""`moco pack`: a data set as tar shards of resized images, which read far faster than huge photos or a slow disk."""

import io
import os
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from common import dist
from common.errors import UsageError
from common.files import PARTIAL, check_output
from common.options import Given
from moco.commands.each_image import for_each_image
from moco.commands.table import PackOptions
from moco.config.resolve import resolve
from moco.data.account import describe_data, open_data
from moco.data.dataset import NO_LABEL, Dataset, Part
from moco.data.decode import Decoder, UnreadableImage
from moco.data.layouts.archives import CLASS_NAMES

_LOSSLESS_SIDE = 128  # JPEG's blocks would be a large part of so small an image


def run(given: Given) -> None:
    options = resolve(PackOptions, given).options
    if options.out is None or options.data is None:
        raise UsageError("name the data and a new folder: moco pack DATA OUT")
    out = Path(os.path.abspath(options.out))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{options.out} exists already: name a new folder")
    check_output(options.out, options.data)
    data = open_data(options)
    options = replace(options, value_range=data.survey.value_range)
    describe_data(data, options)
    partial = out.with_name(f".{out.name}{PARTIAL}")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        written = _write_shards(partial, data.dataset, options)
        partial.replace(out)
    except OSError as error:
        raise UsageError(f"can't write {options.out}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    size = sum(path.stat().st_size for path in out.iterdir())
    dist.rank_zero_info(
        f"wrote {written:,} images to {options.out} ({size / 1e6:,.1f} MB); give that folder as the data"
    )


def _write_shards(folder: Path, dataset: Dataset, options: PackOptions) -> int:
    decoder, written = replace(Decoder.of(options), least_side=options.shorter_side), 0
    for part in (Part.TRAIN, Part.VAL, Part.TEST):
        indices = np.flatnonzero(dataset.parts == part).tolist()
        for number, start in enumerate(range(0, len(indices), options.shard_images)):
            name = f"{part.name.lower()}-{number:06d}.tar"
            images = for_each_image(
                lambda index: _encode(dataset, index, decoder, options),
                indices[start : start + options.shard_images],
                name,
            )
            with tarfile.open(folder / name, "w") as shard:
                for index, result in images:
                    if isinstance(result, UnreadableImage):
                        dist.rank_zero_warn(f"skipping {dataset.source.name(index)}: {result}")
                        continue
                    for suffix, content in result.items():
                        member = tarfile.TarInfo(f"{index:09d}.{suffix}")
                        member.size = len(content)
                        shard.addfile(member, io.BytesIO(content))
                    written += 1
    if dataset.classes:
        names = "".join(" ".join(name.splitlines()) + "\n" for name in dataset.classes)
        (folder / CLASS_NAMES).write_text(names, "utf-8", errors="backslashreplace")
    return written


def _encode(dataset: Dataset, index: int, decoder: Decoder, options: PackOptions) -> dict[str, bytes]:
    """One sample's members, by suffix: the image, its label, and the path that it came from."""
    image, file = Image.fromarray(np.ascontiguousarray(decoder.load(dataset.source, index))), io.BytesIO()
    if (scale := options.shorter_side / min(image.size)) < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
    suffix = "png" if min(image.size) <= _LOSSLESS_SIDE else "jpg"
    image.save(file, "PNG" if suffix == "png" else "JPEG", quality=options.quality)
    label = {} if dataset.labels[index] == NO_LABEL else {"cls": str(dataset.labels[index]).encode()}
    return {suffix: file.getvalue(), **label, "path.txt": os.fsencode(dataset.source.name(index))}
