"""`moco pack`: a data set as tar shards of resized images, which read far faster than huge photos or a slow disk."""

import io
import json
import os
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from common import dist
from common.errors import UsageError
from common.files import PARTIAL
from common.options import Given
from moco.commands import outputs
from moco.commands.table import PackOptions
from moco.config.resolve import resolve
from moco.images.decode import Decoder
from moco.images.raw import Raw, UnreadableImage
from moco.samples.data import describe_data, open_data
from moco.samples.hashing import for_each_image
from moco.samples.layouts.rules import CLASS_NAMES, PACK_RECORD
from moco.samples.table import NO_LABEL, Samples, Split

_LOSSLESS_SIDE = 128  # JPEG's blocks would be a large part of so small an image


def run(given: Given) -> None:
    asked = resolve(PackOptions, given)
    options = asked.options
    if options.out is None or options.data is None:
        raise UsageError("name the data and a new folder: moco pack DATA OUT")
    out = Path(os.path.abspath(options.out))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{options.out} exists already: name a new folder")
    outputs.check_outside(options.out, options.data)
    if dist.world_size() > 1:
        raise UsageError("this command runs in one process, on all cores: start it without a launcher or --nprocs")
    data = open_data(asked)
    describe_data(data, resolve(PackOptions, given, facts=data.facts))
    decoder = replace(data.survey.decoder, least_side=options.shorter_side)
    partial = out.with_name(f".{out.name}{PARTIAL}")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        written = _write_shards(partial, data.samples, decoder, options)
        partial.replace(out)
    except OSError as error:
        raise UsageError(f"can't write {options.out}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if data.samples.table["mask"].null_count < len(data.samples):
        dist.rank_zero_info("masks are not packed: give the original to a probe of masks")
    size = sum(path.stat().st_size for path in out.iterdir())
    dist.rank_zero_info(
        f"wrote {written:,} images to {options.out} ({size / 1e6:,.1f} MB); give that folder as the data"
    )


def _write_shards(folder: Path, samples: Samples, decoder: Decoder, options: PackOptions) -> int:
    written = 0
    for part in (Split.TRAIN, Split.VAL, Split.TEST):
        indices = np.flatnonzero(samples.splits == part).tolist()
        for number, start in enumerate(range(0, len(indices), options.shard_images)):
            name = f"{part.name.lower()}-{number:06d}.tar"
            images = for_each_image(
                lambda index: _encode(samples, index, decoder, options),
                indices[start : start + options.shard_images],
                name,
            )
            with tarfile.open(folder / name, "w") as shard:
                for index, result in images:
                    if isinstance(result, UnreadableImage):
                        dist.rank_zero_warn(f"skipping {samples.source.name(index)}: {result}")
                        continue
                    for suffix, content in result.items():
                        member = tarfile.TarInfo(f"{index:09d}.{suffix}")
                        member.size = len(content)
                        shard.addfile(member, io.BytesIO(content))
                    written += 1
    if samples.classes:
        names = "".join(" ".join(name.splitlines()) + "\n" for name in samples.classes)
        (folder / CLASS_NAMES).write_text(names, "utf-8", errors="backslashreplace")
    record = {
        "classes": [*samples.classes],
        "tags": [*samples.tags.names] if samples.tags else [],
        "bands": options.bands or samples.packed_bands,
        "band_names": decoder.band_names or samples.provenance.packed_band_names,
        # Packing hides the names and tables that these two came from, and settles nothing.
        "doubts": [*samples.warnings] if samples.has_label.any() else [],
        "has_chosen_labels": samples.provenance.has_chosen_labels,
    }
    (folder / PACK_RECORD).write_text(json.dumps(record))
    return written


def _encode(samples: Samples, index: int, decoder: Decoder, options: PackOptions) -> dict[str, bytes]:
    """One sample's members, by suffix: the image, its label and group, and the path that it came from."""
    raw = decoder.load_raw(samples.source, index)
    keeps_values = decoder.channels or (raw.is_deep and not (options.value_range or raw.has_alpha))
    members = _as_tiff(raw, decoder, options) if keeps_values else _as_picture(raw, decoder, options)
    if samples.labels[index] != NO_LABEL:
        members["cls"] = str(samples.labels[index]).encode()
    if (tags := samples.tags) is not None and tags.set_of[index] != NO_LABEL:
        members["cls"] = json.dumps(np.flatnonzero(tags.sets[tags.set_of[index]]).tolist()).encode()
    if samples.groups is not None and samples.groups[index] >= 0:
        members["group"] = os.fsencode(samples.group_names[samples.groups[index]])
    return members | {"path.txt": os.fsencode(samples.source.name(index))}


def _shrunk(image: Image.Image, side: int, how: Image.Resampling) -> Image.Image:
    scale = side / min(image.size)
    return image.resize((round(image.width * scale), round(image.height * scale)), how) if scale < 1 else image


def _as_picture(raw: Raw, decoder: Decoder, options: PackOptions) -> dict[str, bytes]:
    image = _shrunk(decoder.picture(decoder.pixels(raw)), options.shorter_side, Image.Resampling.LANCZOS)
    file = io.BytesIO()
    suffix = "png" if min(image.size) <= _LOSSLESS_SIDE else "jpg"
    image.save(file, "PNG" if suffix == "png" else "JPEG", quality=options.quality)
    return {suffix: file.getvalue()}


def _as_tiff(raw: Raw, decoder: Decoder, options: PackOptions) -> dict[str, bytes]:
    """In the original's units, so that one --value-range serves both. A page for each band, unless they are colours."""
    values, file = decoder.chosen(raw), io.BytesIO()
    planes = values.transpose(2, 0, 1)
    if min(values.shape[:2]) > options.shorter_side:
        images = (Image.fromarray(plane.astype(np.float32)) for plane in planes)
        planes = np.array([_shrunk(image, options.shorter_side, Image.Resampling.BILINEAR) for image in images])
        planes = (planes if values.dtype.kind == "f" else planes.round()).astype(values.dtype)
    if decoder.channels or len(planes) == 1:
        metadata = {"axes": "CYX", "band_names": decoder.band_names}
        tifffile.imwrite(file, planes, photometric="minisblack", metadata=metadata, compression="zlib")
    else:
        tifffile.imwrite(file, planes.transpose(1, 2, 0), photometric="rgb", compression="zlib")
    return {"tif": file.getvalue()}
