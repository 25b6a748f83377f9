"""How ranks find each other, and how a rank that waits learns for whom."""

import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from urllib.parse import urlparse

from torch.distributed import DistError, DistNetworkError, FileStore, PrefixStore, Store, TCPStore

from common import network
from common.errors import LostPeerError, UsageError
from common.ranks import LOOPBACK, Placement

_TRANSPORT_ERROR = re.compile(r"gloo|NCCL|Connection (closed|reset)|Timed out", re.IGNORECASE)


def free_loopback_url() -> str:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return f"tcp://{LOOPBACK}:{probe.getsockname()[1]}"


def is_loopback(url: str) -> bool:
    host = urlparse(url).hostname or ""
    return host in ("localhost", "::1") or host.startswith("127.")


class Rendezvous:
    """The job's key-value store, and a thread that reports who is late.

    A store may outlive a job: torchrun keeps its own across restarts, and across the calls of one script. So rank 0
    opens a new round of keys each time, and the others follow it. They can't go by torchrun's count of restarts, since
    each agent keeps its own.
    """

    def __init__(self, url: str, placement: Placement, timeout: float) -> None:
        self.url = url
        self.rank = placement.rank
        self.world_size = placement.world_size
        self.timeout = timeout
        self.patience = min(15.0, timeout / 3)  # seconds of waiting before a rank speaks up
        self._all_rounds = self._open_store(url)
        self._round = 0  # none yet
        self.store = PrefixStore("round0", self._all_rounds)
        self._meetings = 0  # every rank enters the same waits in the same order, so a count names a wait
        self._current: tuple[int, str, float] | None = None
        self._late: list[int] = []
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="late ranks", daemon=True)
        self._watcher.start()

    def join(self) -> None:
        """Return once every rank has arrived."""
        with self.waiting("to join"):
            if self.rank == 0:
                self.store = PrefixStore(f"round{self._all_rounds.add('rounds', 1)}", self._all_rounds)
                self._await(lambda: self._all_have("joined", first=1))
                self.store.set("begun", "yes")
            else:
                self._await(self._follow)

    def _follow(self) -> bool:
        """Join the newest round, unless it began without this process. True once the one that it joined has begun."""
        try:
            if self._round and self.store.check(["begun"]):
                return True
            newest = self._all_rounds.add("rounds", 0)
            store = PrefixStore(f"round{newest}", self._all_rounds)
            if newest != self._round and not store.check(["begun"]):
                store.set(f"joined/{self.rank}", "yes")
                self._round = newest
                self.store = store
        except DistNetworkError:
            if self._round:
                raise
            self._all_rounds = self._open_store(self.url)  # that was the store of rank 0's last call, now closed
        return False

    def _await(self, is_done: Callable[[], bool]) -> None:
        if not _poll(is_done, self.timeout):
            raise DistError("Timed out")

    def _all_have(self, key: str, first: int = 0) -> bool:
        return self.store.check([f"{key}/{rank}" for rank in range(first, self.world_size)])

    def interface_for_gloo(self) -> str:
        """Empty where gloo's own choice will do. All ranks must call this together.

        Gloo listens where the machine's name resolves to, and many systems map that name to loopback. Such a node takes
        the interface that leads to rank 0. Rank 0's node has to learn its own address from the others.
        """
        with self.waiting("to connect"):
            if self.rank == 0:
                self.store.set("host", socket.gethostname())
            host = urlparse(self.url).hostname if self.url.startswith("tcp://") else None
            if address := network.outside_address(host or self.store.get("host").decode()):
                self.store.set("address", address)
            self.store.set(f"looked/{self.rank}", "yes")
            self._await(lambda: self._all_have("looked"))
            if not address and self.store.check(["address"]):
                address = self.store.get("address").decode()
        if not address or network.outside_address(socket.gethostname()):
            return ""
        return network.interface_towards(address)

    @contextmanager
    def waiting(self, purpose: str) -> Iterator[None]:
        """Wrap a call that blocks on other ranks. It costs no traffic unless the wait drags on."""
        self._meetings += 1
        start = time.monotonic()
        self._late = []
        self._current = (self._meetings, purpose, start)
        try:
            yield
        except RuntimeError as error:
            if "/dev/shm" in str(error) or not (isinstance(error, DistError) or _TRANSPORT_ERROR.search(str(error))):
                raise
            if time.monotonic() - start >= 0.9 * self.timeout:
                raise self._gave_up(f"{_name(self._late)} {purpose}") from error
            others = _name([1 - self.rank] if self.world_size == 2 else [])
            reason = re.sub(r"^\[\S+\] ", "", str(error)).splitlines()[0].split(". ")[0]
            raise LostPeerError(f"lost contact with {others} ({reason})") from error
        finally:
            self._current = None

    def first_to_say(self, message: str) -> bool:
        """True on one of the ranks that fail with this message, so that it is shown once."""
        try:
            first = self.store.add(f"said/{message}", 1) == 1
        except RuntimeError:
            return True
        if self.rank == 0:  # the store ends with it, so it lingers for the others
            with suppress(RuntimeError):
                _poll(lambda: self.store.add(f"said/{message}", 0) == self.world_size, 2)
        return first

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(1)

    def _watch(self) -> None:
        reported_at = 0.0
        while not self._closed.wait(self.patience / 8):
            if (current := self._current) is None:
                continue
            meeting, purpose, start = current
            waited = time.monotonic() - start
            with suppress(RuntimeError):  # a store that is gone fails the wait itself
                if waited > self.patience / 4:
                    self.store.set(f"at/{self.rank}", str(meeting))
                if waited < self.patience:
                    continue
                if self.rank != 0 and not self._late:
                    self._late = [0]  # stands if the look-up hangs, since rank 0 serves the store
                present = [rank for rank in range(self.world_size) if self.store.add(f"at/{rank}", 0) >= meeting]
                self._late = sorted(set(range(self.world_size)) - set(present))
                if self._late and present[0] == self.rank and time.monotonic() - reported_at > 4 * self.patience:
                    reported_at = time.monotonic()
                    self._say_waiting(f"{_name(self._late)} {purpose}")

    def _open_store(self, url: str) -> Store:
        if url.startswith("file://"):
            path = url.removeprefix("file://")
            if not os.path.isdir(os.path.dirname(path) or "."):
                raise UsageError(f"--dist-url {url}: its folder does not exist")
            return FileStore(path, self.world_size)
        try:
            parts = urlparse(url)
            host = parts.hostname
            port = parts.port
        except ValueError:
            host = port = None
        if not url.startswith("tcp://") or not host or not port:
            raise UsageError(f"--dist-url {url}: expected tcp://HOST:PORT, file://PATH or env://")
        timeout = timedelta(seconds=self.timeout)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and str(port) == os.environ.get("MASTER_PORT"):
            return TCPStore(host, port, timeout=timeout)  # torchrun serves it
        if self.rank != 0:
            self._await_server(host, port)
            return TCPStore(host, port, timeout=timeout)
        # Bound here, because TCPStore alone listens on every interface, even for a loopback address.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host if is_loopback(url) else "", port), family=family)
        except OSError as error:
            raise UsageError(
                f"can't listen on port {port} ({os.strerror(error.errno or 0)}): choose another with --dist-url"
            ) from None
        return TCPStore(
            host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def _await_server(self, host: str, port: int) -> None:
        def answers() -> bool:
            with suppress(OSError), socket.create_connection((host, port), timeout=self.patience):
                return True
            return False

        whom = f"rank 0 to listen at {host}:{port}"
        if not _poll(answers, self.patience):
            self._say_waiting(whom)
            if not _poll(answers, self.timeout - self.patience):
                raise self._gave_up(whom)

    def _say_waiting(self, whom: str) -> None:
        sys.stderr.write(f"rank {self.rank} is waiting for {whom} (for up to {self.timeout:g} s)\n")

    def _gave_up(self, whom: str) -> LostPeerError:
        return LostPeerError(f"timed out after {self.timeout:g} s waiting for {whom}; --dist-timeout sets the limit")


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """False if the time ran out. A blocking call of the store would hold up the watcher, and signals too."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _name(ranks: Sequence[int]) -> str:
    if not ranks:
        return "another rank"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks[:8]))}{more}"
