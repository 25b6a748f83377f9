"""Decoding ordinary JPEGs on the GPU. It takes time from training, so it pays only where cores are few."""

import io
import threading
import warnings
from concurrent.futures import Executor
from contextlib import suppress

import numpy as np
import torch
import torchvision.io
from PIL import Image
from torch import Tensor

from moco.images.decode import Decoder, orientation
from moco.images.raw import UnreadableImage
from moco.images.source import Source

_TOLERANCE = 2.0  # mean grey levels; nvJPEG rounds and upsamples colour a little differently from libjpeg


class GpuJpeg:
    def __init__(self, decoder: Decoder, device: torch.device) -> None:
        self.decoder, self.device = decoder, device
        self._lock = threading.Lock()  # torchvision has one decoder for the process
        warnings.filterwarnings("ignore", module=r"torchvision\.io|moco\.images\.gpu_jpeg")  # 0.29 deprecates it

    def why_not(self) -> str | None:
        """None if it gives the CPU's picture on this device."""
        ramp = np.linspace(0, 255, 96)
        picture = np.stack(np.broadcast_arrays(ramp[None], ramp[:64, None], 255 - ramp[None]), 2).astype(np.uint8)
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "JPEG", quality=90)
        try:
            got = self._decode([file.getvalue()])[0].cpu().numpy()
            error = np.abs(got.astype(int) - np.asarray(Image.open(file))).mean()
        except Exception as failure:
            return f"{type(failure).__name__}: {failure}"
        return None if error <= _TOLERANCE else f"it is off by {error:.1f} grey levels"

    def decode(self, source: Source, indices: list[int], pool: Executor) -> dict[int, Tensor]:
        """[height, width, 3] for the images that it can serve. The rest are left to the CPU, each alone."""
        wanted = [index for index in dict.fromkeys(indices) if index >= 0]
        contents = pool.map(lambda index: self._read_if_ordinary(source, index), wanted)
        return self._decode_what_works({index: jpeg for index, jpeg in zip(wanted, contents, strict=True) if jpeg})

    def _read_if_ordinary(self, source: Source, index: int) -> bytes | None:
        """nvJPEG ignores EXIF, can't shrink, and does not notice a file that was cut short."""
        with suppress(UnreadableImage, OSError, ValueError):
            content = source.read(index)
            if isinstance(content, bytes) and content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9"):
                image = self.decoder.header(content)
                plain = image.mode == "RGB" and not image.info.get("progressive") and "adobe" not in image.info
                unchanged = orientation(image) == 1 and self.decoder.shrink_factor(*image.size) == 1
                as_it_is = not (self.decoder.bands or self.decoder.channels or self.decoder.dtype != np.uint8)
                return content if plain and unchanged and as_it_is else None
        return None

    def _decode_what_works(self, jpegs: dict[int, bytes]) -> dict[int, Tensor]:
        try:
            return dict(zip(jpegs, self._decode(list(jpegs.values())), strict=True)) if jpegs else {}
        except RuntimeError:  # one bad file fails the whole list, so halve the list until it stands alone
            items = list(jpegs.items())
            halves = (items[: len(items) // 2], items[len(items) // 2 :]) if len(items) > 1 else ()
            return {index: image for half in halves for index, image in self._decode_what_works(dict(half)).items()}

    def _decode(self, jpegs: list[bytes]) -> list[Tensor]:
        encoded = [torch.frombuffer(bytearray(jpeg), dtype=torch.uint8) for jpeg in jpegs]
        with self._lock:
            # The hardware engine ignores stream order, and could overwrite a freed block that a queued kernel still
            # reads. Freed blocks return only to their own stream, so draining this thread's stream is enough.
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()
            images = torchvision.io.decode_jpeg(encoded, mode="RGB", device=self.device)
        return [image.permute(1, 2, 0) for image in images]
