"""Kill a run at random moments until it ends. test_faults.py keeps a short version; this runs a long one:

python -m pytest tests/kills.py -s
"""

import os
import random
import signal
import time

import pytest
from helpers import ROOT, TINY, assert_same_run, finish, losses, rows, start, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def kill_and_resume(images, tmp_path, processes, kills, flags=()):
    chance, folder = random.Random(processes), tmp_path / "killed"
    command = (
        ROOT / "main_moco.py",
        images,
        *TINY,
        "--epochs",
        2 * kills + 2,
        "--save-minutes",
        0.001,
        "--knn-freq",
        3,
        "--nprocs",
        processes,
        *flags,
        "--output-dir",
    )
    finish(start(*command, "whole"))
    ways = [
        (signal.SIGKILL, True),
        (signal.SIGTERM, False),
        (signal.SIGKILL, False),
        (signal.SIGINT, True),
        (signal.SIGUSR1, False),
    ]
    for number in range(kills):
        (stop_signal, while_saving), began = ways[number % len(ways)], time.time()
        process, target = start(*command, folder), len(losses(folder)) + chance.randint(1, 4)
        wait_until(
            lambda target=target, began=began: (
                len(losses(folder)) >= target and (folder / "metrics.jsonl").stat().st_mtime > began
            ),
            process,
        )
        while while_saving and not any(folder.glob(".*.pth.tar.partial")) and process.poll() is None:
            pass
        time.sleep(0 if while_saving else chance.uniform(0, 0.02))
        os.killpg(process.pid, stop_signal)
        finish(process, -stop_signal if stop_signal == signal.SIGKILL else 128 + stop_signal)
    finish(start(*command, folder))
    assert_same_run(folder, tmp_path / "whole")
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("pretrain/loss")] == [
        row["step"] for row in rows(folder) if "loss" in row
    ]
    assert not any(folder.glob(".*.partial"))


@pytest.mark.parametrize("processes", [1, 2])
def test_twenty_kills(images, tmp_path, processes):
    kill_and_resume(images, tmp_path, processes, kills=20)
