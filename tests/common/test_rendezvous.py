"""Ranks meet whatever earlier jobs left in the store, and on an interface that leads to the others.

All sockets here are on loopback. Other nodes' names and routes are made up.
"""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from helpers import finish, start, wait_until
from torch.distributed import FileStore

from common import dist, network
from common.errors import LostPeerError
from common.ranks import Placement
from common.rendezvous import Rendezvous


def meet(url, rank, word, ranks=2, timeout=60):
    """Returns the word that rank 0 brought."""
    with closing(Rendezvous(url, Placement(rank, ranks), timeout)) as rendezvous:
        rendezvous.join()
        if rank == 0:
            rendezvous.store.set("word", word)
            rendezvous.store.wait([f"heard/{other}" for other in range(1, ranks)])
            return word
        heard = rendezvous.store.get("word").decode()
        rendezvous.store.set(f"heard/{rank}", "yes")
        return heard


@pytest.mark.parametrize("early", [0, 1])
def test_ranks_meet_in_a_store_that_finished_and_failed_jobs_have_used(tmp_path, early):
    url = f"file://{tmp_path}/store"
    holder = FileStore(f"{tmp_path}/store", -1)  # keeps the file, as torchrun keeps its store
    holder.add("users", 1)

    def job(word):
        with ThreadPoolExecutor() as pool:
            first = pool.submit(meet, url, early, word, ranks=2)
            time.sleep(0.2)
            assert not first.done()
            return [meet(url, 1 - early, word, ranks=2), first.result()]

    left_behind = [Rendezvous(url, Placement(rank, 2), 60) for rank in (0, 1)]  # as killed ranks, they never close it
    with ThreadPoolExecutor() as pool:
        list(pool.map(Rendezvous.join, left_behind))
    left_behind[0].store.set("word", "stale")
    assert job("second") == ["second"] * 2
    with pytest.raises(LostPeerError):
        meet(url, 0, "alone", timeout=0.1)
    assert job("third") == ["third"] * 2
    for rendezvous in left_behind:
        rendezvous.close()


def test_a_rank_that_reaches_the_store_of_the_last_call_waits_for_the_next(port):
    url = f"tcp://127.0.0.1:{port}"
    last = [Rendezvous(url, Placement(rank, 2), 60) for rank in (0, 1)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(Rendezvous.join, last))
        early = Rendezvous(url, Placement(1, 2), 60)
        joining = pool.submit(early.join)
        time.sleep(0.2)
        assert not joining.done()
        while last:
            last.pop().close()
        with closing(early), closing(Rendezvous(url, Placement(0, 2), 60)) as following:
            following.join()
            joining.result()


def die_once_while_the_other_is_blocked():
    options = dist.LaunchOptions(device="cpu", dist_timeout=120)
    with dist.session(options):
        is_first_attempt = not Path("died").exists()
        dist.barrier()
        if is_first_attempt and dist.rank() == 1:
            Path("died").touch()
            os._exit(1)
        if is_first_attempt:
            time.sleep(600)
    with dist.session(options):
        counts = dist.all_gather_objects(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        print("restarts:", sorted(counts))


@pytest.mark.slow
def test_two_torchrun_agents_that_count_their_restarts_differently_meet_again(port):
    flags = f"--nnodes 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1"
    agents = [
        start("-m", "torch.distributed.run", *flags.split(), "--rdzv-conf", f"is_host={is_host}", __file__)
        for is_host in (1, 0)
    ]
    try:
        wait_until(lambda: all(agent.poll() is not None for agent in agents))
    finally:
        for agent in agents:
            agent.terminate()
    assert "restarts: [0, 1]" in "".join(map(finish, agents))


# For each node: its name, what names resolve to there, and the interface of each route.
FIRST = ("first", {"first": "127.0.1.1"}, {"192.0.2.1": "eth1"})
SECOND = ("second", {"first": "192.0.2.1", "second": "127.0.1.1"}, {"192.0.2.1": "ib0"})
NAMELESS = ("second", {"first": "192.0.2.1"}, {"192.0.2.1": "ib0"})
WELL_NAMED = ("second", {"first": "192.0.2.1", "second": "192.0.2.2"}, {"192.0.2.1": "ib0"})


@pytest.mark.parametrize("url", ["tcp://first:1", "file://store"])
@pytest.mark.parametrize(
    ("other", "interfaces"),
    [(SECOND, ["eth1", "ib0"]), (NAMELESS, ["eth1", "ib0"]), (WELL_NAMED, ["eth1", ""]), (FIRST, ["", ""])],
)
def test_a_node_whose_name_is_loopback_takes_the_interface_that_leads_to_rank_0(monkeypatch, url, other, interfaces):
    node = threading.local()

    def resolve(host, port, **_):
        if host not in node.addresses:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (node.addresses[host], 0))]

    monkeypatch.setattr(socket, "gethostname", lambda: node.name)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(network, "interface_towards", lambda address: node.routes[address])
    monkeypatch.setattr(Rendezvous, "_open_store", lambda self, url: FileStore("store", 2))

    def choose(rank):
        node.name, node.addresses, node.routes = (FIRST, other)[rank]
        placement = Placement(rank, 2)
        with closing(Rendezvous(url, placement, 60)) as rendezvous:
            rendezvous.join()
            return dist._interfaces(rendezvous, placement)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(choose, (0, 1))) == [{"GLOO_SOCKET_IFNAME": name} for name in interfaces]


def test_the_routing_table_names_the_interface():
    assert network.interface_towards("127.0.0.1") == network.LOOPBACK_INTERFACE


if __name__ == "__main__":
    die_once_while_the_other_is_blocked()
