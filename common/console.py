"""What the user reads: log lines, warnings, errors, and a progress bar where there is a terminal."""

import logging
import sys
import time
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from tqdm import tqdm

from common.ranks import find_placement

_QUIET_SECONDS = 30.0  # without a terminal, long work says how far it is this often
_CONTROLS = ("Cc", "Cf", "Zl", "Zp")


def as_text(text: str) -> str:
    """On one line, and with nothing that a terminal would obey: a file's name may hold anything."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _CONTROLS else char for char in text)


def _write(line: str, stream: TextIO) -> None:
    with suppress(OSError):  # a closed terminal or pipe must not cost the run its checkpoint
        encoding = stream.encoding or "utf-8"
        line = "\n".join(map(as_text, line.split("\n")))
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n", stream, end="")
        stream.flush()


class _StandardOutput(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.getLogger().handlers]
        if sys.stdout not in streams and sys.stderr not in streams:  # or the program's own logging shows the line
            _write(self.format(record), sys.stdout)


logger = logging.getLogger("rank_zero")
logger.setLevel(logging.INFO)
logger.addHandler(_StandardOutput())


def error(message: str) -> None:
    _write(f"error: {as_text(message)}", sys.stderr)


@contextmanager
def plain_warnings(plain: type[Warning]) -> Iterator[None]:
    """Show warnings of this class without a source line, which means nothing to the user of a command."""
    original = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, plain):
            _write(f"warning: {as_text(str(message))}", sys.stderr)
        else:
            original(message, category, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", category=plain, append=True)
        warnings.showwarning = show
        yield


def duration(seconds: float) -> str:
    return tqdm.format_interval(seconds)


class Progress:
    """A bar with an ETA on a terminal, and plain lines anywhere else."""

    def __init__(self, label: str, total: int, done: int = 0, *, unit: str, visible: bool) -> None:
        self.label, self.total, self.done, self.unit, self.visible = label, total, done, unit, visible
        self._first, self._start = done, time.monotonic()
        self._last_line = self._start
        self._bar = None
        # mpirun gives each rank a terminal, even where its own output goes to a file.
        if visible and sys.stdout.isatty() and find_placement().launcher != "Open MPI":
            self._bar = tqdm(
                desc=label,
                total=total,
                initial=done,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                smoothing=0,
                bar_format="{desc} {percentage:3.0f}%|{bar}| {n}/{total} ETA {remaining}{postfix}",
            )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self._bar is not None:
            self._bar.set_description_str(self.label, refresh=False)
            self._bar.update(count)
        elif time.monotonic() - self._last_line > _QUIET_SECONDS:
            self.report("")

    def report(self, metrics: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(metrics)
        elif self.visible:
            self._last_line = time.monotonic()
            pace = (self._last_line - self._start) / max(1, self.done - self._first)
            eta = duration(pace * (self.total - self.done))
            parts = (self.label, f"{self.unit} {self.done}/{self.total}", metrics, f"ETA {eta}")
            logger.info("  ".join(filter(None, parts)))
