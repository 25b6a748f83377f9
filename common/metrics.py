"""A run's metrics, written to metrics.jsonl and to TensorBoard as they come."""

import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from common.files import writing

ROWS, TENSORBOARD = "metrics.jsonl", "tensorboard"
_EVENTS = f"{TENSORBOARD}/events.out.tfevents.*.run"

Mark = dict[str, int]  # the length in bytes of each log file


class MetricsLog:
    """Append-only files. A checkpoint keeps their lengths and a resume cuts them back, so each step stands once.

    Events are written in the caller's thread: SummaryWriter's own thread would hide a full disk and blur the lengths.
    """

    def __init__(self, folder: Path, mark: Mark) -> None:
        self.folder = folder
        with writing(folder):
            for path in self._paths():
                length = mark.get(self._name(path), 0)
                if length == 0:
                    path.unlink()
                elif length < path.stat().st_size:
                    os.truncate(path, length)
            events = folder / _EVENTS.replace("*", f"{time.time():.6f}")
            events.parent.mkdir(exist_ok=True)
            self._rows: BinaryIO = (folder / ROWS).open("ab", buffering=0)
            self._events: BinaryIO = events.open("ab", buffering=0)
        self._add_event(Event(file_version="brain.Event:2"))

    def add_metrics(self, section: str, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        self._append(self._rows, json.dumps({"step": step, "epoch": epoch, **metrics}).encode() + b"\n")
        values = [Summary.Value(tag=f"{section}/{name}", simple_value=value) for name, value in metrics.items()]
        self._add_event(Event(step=step, summary=Summary(value=values)))

    def add_picture(self, tag: str, step: int, pixels: NDArray[np.uint8]) -> None:
        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "PNG", compress_level=1)
        height, width, channels = pixels.shape
        image = Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=png.getvalue())
        self._add_event(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def add_hyperparameters(self, settings: Mapping[str, object]) -> None:
        shown = {
            name: value if isinstance(value, bool | int | float) else str(value) for name, value in settings.items()
        }
        self._add_event(Event(summary=hparams_pb(shown)))

    def mark(self) -> Mark:
        with writing(self.folder / ROWS):
            os.fsync(self._rows.fileno())
            os.fsync(self._events.fileno())
        return {self._name(path): path.stat().st_size for path in self._paths()}

    def close(self) -> None:
        self._rows.close()
        self._events.close()

    def _add_event(self, event: Event) -> None:
        event.wall_time = time.time()
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self._append(self._events, record.getvalue())

    def _append(self, file: BinaryIO, content: bytes) -> None:
        with writing(Path(file.name)):
            while content:  # a disk that is filling up takes a part, and refuses only the rest
                content = content[file.write(content) :]

    def _paths(self) -> list[Path]:
        return [*self.folder.glob(ROWS), *self.folder.glob(_EVENTS)]

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def read_rows(folder: Path) -> list[dict[str, float]]:
    """Without a last line that a live or killed run has left half written."""
    lines = (folder / ROWS).read_text().splitlines(keepends=True) if (folder / ROWS).exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def read_pictures(folder: Path) -> dict[str, bytes]:
    """The newest PNG under each tag."""
    pictures: dict[str, bytes] = {}
    for path in sorted(folder.glob(_EVENTS)):
        for event in LegacyEventFileLoader(str(path)).Load():
            pictures |= {
                value.tag: value.image.encoded_image_string for value in event.summary.value if value.HasField("image")
            }
    return pictures
