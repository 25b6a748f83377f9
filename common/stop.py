"""Stop signals. They end the process where it stands, unless a loop has deferred them to save first."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from common.errors import Stopped

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
_ECHO_SECONDS = 0.1  # `timeout` and some shells send one signal twice: to the process, then to its group

_requested = 0
_deferred = False


def requested() -> int:
    """The first stop signal that this process got, or 0."""
    return _requested


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, a signal only shows in `requested()`."""
    global _deferred
    before = _deferred
    _deferred = True
    try:
        yield
    finally:
        _deferred = before


@contextmanager
def handled(on_second_interrupt: Callable[[], None]) -> Iterator[None]:
    """Take over the stop signals, and hand them back afterwards."""
    global _requested
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    first_time = 0.0

    def handle(number: int, frame: FrameType | None) -> None:
        global _requested
        nonlocal first_time
        if not _requested:
            _requested = number
            first_time = time.monotonic()
            if not _deferred:
                raise Stopped(number)
        elif number == signal.SIGINT and time.monotonic() - first_time > _ECHO_SECONDS:
            on_second_interrupt()

    before = {number: signal.signal(number, handle) for number in _heeded()}
    try:
        set_blocked(False)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _requested = 0


@contextmanager
def only_where_handled() -> Iterator[None]:
    """Around all that a process does: outside `handled`, and until the process is gone, a signal has no effect."""
    for number in _heeded():
        signal.signal(number, lambda *_: None)  # SIG_IGN would drop a signal that is blocked and waiting
    try:
        yield
    finally:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # Python takes its own handlers down as it exits


def _heeded() -> list[signal.Signals]:
    """Under nohup, a closed terminal is no reason to stop."""
    return [s for s in SIGNALS if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]


def set_blocked(blocked: bool) -> None:
    """A blocked signal waits. Children inherit the block, which covers them until their handlers are in place."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, SIGNALS)


def exit_at_once() -> None:
    os._exit(128 + signal.SIGINT)


def when_orphaned(parent: int) -> None:
    """Ask this process to stop once its launcher is gone, so that no rank outlives its job."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="orphan watch", daemon=True).start()
