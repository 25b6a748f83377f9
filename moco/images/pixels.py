"""Getting a batch's pixels to where they are rendered: decoded on threads, or kept there if all of them fit."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from common import hardware
from moco.images.decode import Decoder, Pixels
from moco.images.gpu_jpeg import GpuJpeg
from moco.images.order import PADDING
from moco.images.raw import UnreadableImage
from moco.images.source import Source
from moco.kernels.bands import in_threes
from moco.kernels.views import Images

_JOBS_A_THREAD = 2


@dataclass(frozen=True)
class Loaded:
    images: Images  # one black pixel where the index is PADDING or the image is unreadable
    unreadable: dict[int, str]  # index: reason


class PixelStore:
    def __init__(
        self, source: Source, decoder: Decoder, device: torch.device, threads: int, gpu_jpeg: GpuJpeg | None = None
    ) -> None:
        self.source, self.decoder, self.device, self.threads = source, decoder, device, threads
        self.gpu_jpeg = gpu_jpeg
        self._pool = ThreadPoolExecutor(threads, "decode")
        self._resident: Loaded | None = None

    def keep_resident(self) -> None:
        """Decode every image now, once for the whole run."""
        self._resident = self._decode(np.append(np.arange(len(self.source)), PADDING), pinned=False)
        hardware.synchronize(self.device)  # other streams will read it

    def load(self, indices: NDArray[np.int64]) -> Loaded:
        if self._resident is None:
            return self._decode(indices, pinned=self.device.type == "cuda")
        known = self._resident.unreadable
        unreadable = {index: known[index] for index in known.keys() & indices.tolist()} if known else {}
        return Loaded(self._resident.images[indices], unreadable)  # PADDING is -1, the blank at the end

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _decode(self, indices: NDArray[np.int64], pinned: bool) -> Loaded:
        unreadable: dict[int, str] = {}
        on_gpu = self.gpu_jpeg.decode(self.source, indices.tolist(), self._pool) if self.gpu_jpeg else {}

        channels = self.decoder.channels or 3
        blank = np.zeros((1, 1, channels), self.decoder.dtype)

        def decode(index: int) -> Pixels:
            try:
                return blank if index == PADDING or index in on_gpu else self.decoder.load(self.source, index)
            except UnreadableImage as error:
                unreadable[index] = str(error)
                return blank

        jobs = np.array_split(np.arange(len(indices)), max(_JOBS_A_THREAD * self.threads, len(indices) // 256))
        decoded = self._pool.map(lambda rows: [in_threes(decode(index)) for index in indices[rows].tolist()], jobs)
        pictures = [picture for part in decoded for picture in part]
        table = table_of([picture.shape[1:3] for picture in pictures], channels=channels)
        dtype = torch.from_numpy(blank).dtype
        buffer = torch.empty(sum(picture.size for picture in pictures), dtype=dtype, pin_memory=pinned)
        flat = buffer.numpy()

        def pack(rows: NDArray[np.int64]) -> None:
            for row, offset in zip(rows.tolist(), table[rows, 0].tolist(), strict=True):
                flat[offset : offset + pictures[row].size].reshape(pictures[row].shape)[:] = pictures[row]

        list(self._pool.map(pack, jobs))
        pixels = buffer.to(self.device, non_blocking=True)
        if on_gpu:
            places = dict(
                zip(on_gpu, table_of([image.shape[:2] for image in on_gpu.values()], len(pixels)), strict=True)
            )
            table = np.stack([places.get(index, row) for index, row in zip(indices.tolist(), table, strict=True)])
            pixels = torch.cat([pixels, *(image.reshape(-1) for image in on_gpu.values())])
        return Loaded(Images(pixels, table), unreadable)


def alone(picture: Pixels) -> Images:
    return Images(torch.from_numpy(np.array(in_threes(picture), order="C")).flatten(), table_of([picture.shape[:2]]))


def table_of(sizes: Sequence[Sequence[int]], start: int = 0, channels: int = 3) -> NDArray[np.int64]:
    lengths = (channels + -channels % 3) * np.prod(sizes, axis=1, dtype=np.int64)
    return np.column_stack([start + lengths.cumsum() - lengths, sizes])
