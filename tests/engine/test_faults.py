"""Never lose a run, never train silently wrong: each row of the table in docs/runs.md."""

import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import (
    PROBE,
    ROOT,
    TINY,
    assert_same_run,
    finish,
    load,
    losses,
    refusal,
    rows,
    start,
    succeed,
    summary,
    torchrun,
    wait_until,
)
from kills import kill_and_resume

from moco.methods.queue import MoCoQueue

MAIN = ROOT / "main_moco.py"
ENDLESS = (*TINY, "--epochs", 100_000, "--save-freq", 100_000, "--knn-freq", 0, "--output-dir", "run")


def children(process):
    """The ranks, in the order in which they were started."""
    pids = [
        int(pid) for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]
    return [pid for pid in pids if b"resource_tracker" not in Path(f"/proc/{pid}/cmdline").read_bytes()]


def training(tmp_path, *command):
    process = start(*command)
    wait_until(lambda: len(losses(tmp_path / "run")) >= 3, process)
    return process


@pytest.fixture
def paused(images, tmp_path):
    """At step 8, with the save of step 6 before it."""
    succeed("pretrain", images, *TINY, "--output-dir", "run", "--max-steps", 8)
    return tmp_path / "run"


@pytest.mark.parametrize("processes", [1, 2])
def test_a_killed_run_ends_as_an_unbroken_one(images, tmp_path, processes):
    kill_and_resume(images, tmp_path, processes, kills=3 if processes == 1 else 2)


def test_a_run_begun_on_one_process_ends_on_two(images, paused, pretrained):
    succeed("pretrain", images, *TINY, "--output-dir", "run", "--nprocs", 2)
    assert losses(paused) == pytest.approx(losses(pretrained), rel=1e-4)
    torch.testing.assert_close(load(paused)["state_dict"], load(pretrained)["state_dict"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("launcher", "target", "stop_signal"),
    [
        ("ours", "launcher", signal.SIGINT),
        ("ours", "rank", signal.SIGUSR1),
        ("ours", "launcher", signal.SIGKILL),
        ("torchrun", "launcher", signal.SIGTERM),
        ("torchrun", "launcher", signal.SIGUSR1),
        ("torchrun", "rank", signal.SIGINT),
    ],
)
def test_a_signal_stops_all_ranks_at_one_saved_step(images, tmp_path, port, launcher, target, stop_signal):
    command = (MAIN, images, *ENDLESS)
    process = training(tmp_path, *((*command, "--nprocs", 2) if launcher == "ours" else torchrun(port, *command)))
    os.kill(process.pid if target == "launcher" else children(process)[1], stop_signal)
    output = finish(process, 128 + stop_signal if launcher == "ours" and stop_signal != signal.SIGKILL else None)
    step = load(tmp_path / "run")["step"]
    assert f"saved at step {step:,}" in output
    assert len(losses(tmp_path / "run")) == step


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_reaches_the_ranks_again_as_they_exit_is_no_failure(images, tmp_path, stop_signal):
    """A signal to the group comes once directly, and once more whenever the launcher gets to pass it on."""
    process = training(tmp_path, MAIN, images, *ENDLESS, "--nprocs", 2)
    alive = set(children(process))

    def signal_again():
        for pid in list(alive):
            try:
                os.kill(pid, stop_signal)
            except ProcessLookupError:
                alive.remove(pid)
        return not alive

    wait_until(signal_again)
    saved, stopped = finish(process, 128 + stop_signal).splitlines()[-2:]
    assert saved.startswith(f"saved at step {load(tmp_path / 'run')['step']:,} ")
    assert stopped == f"stopped by {stop_signal.name}"


def test_a_second_ctrl_c_exits_at_once_and_a_hung_rank_is_named(images, tmp_path):
    process = training(tmp_path, MAIN, images, *ENDLESS, "--nprocs", 2, "--dist-timeout", 18)
    os.kill(children(process)[1], signal.SIGSTOP)
    assert any("rank 0 is waiting for rank 1" in line for line in process.stdout)
    os.killpg(process.pid, signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    os.killpg(process.pid, signal.SIGINT)
    assert "timed out" not in finish(process, 130)


def test_a_dead_rank_ends_the_job_by_name_and_a_live_run_keeps_others_out(images, tmp_path, capsys):
    process = training(tmp_path, MAIN, images, *ENDLESS, "--nprocs", 2)
    assert "another run is writing to run" in refusal(capsys, "pretrain", images, *ENDLESS)
    os.kill(children(process)[1], signal.SIGKILL)
    output = finish(process, 1)
    assert "rank 1 was killed by SIGKILL" in output
    assert "Traceback" not in output
    succeed("pretrain", images, *ENDLESS, "--max-steps", 1)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: os.truncate(path, 5000), lambda path: path.write_bytes(b"")]
)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(images, paused, pretrained, capsys, damage):
    damage(paused / "last.pth.tar")
    succeed("pretrain", images, *TINY, "--output-dir", "run")
    assert "going back to previous.pth.tar, at step 6" in capsys.readouterr().err
    assert_same_run(paused, pretrained)


def test_with_no_whole_checkpoint_a_run_does_not_start_over(images, paused, capsys):
    for path in paused.glob("*.pth.tar"):
        flip_a_bit(path)
    assert "no older checkpoint that is whole" in refusal(capsys, "pretrain", images, *TINY, "--output-dir", "run")


def test_a_full_disk_keeps_the_last_good_checkpoint(images, paused, pretrained):
    before = (paused / "last.pth.tar").read_bytes()
    limit = len(before) // 2  # no file may grow beyond this
    process = start(
        MAIN,
        images,
        *TINY,
        "--output-dir",
        "run",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "error: can't write run/" in finish(process, 1).splitlines()[-1]
    assert (paused / "last.pth.tar").read_bytes() == before
    succeed("pretrain", images, *TINY, "--output-dir", "run")
    assert_same_run(paused, pretrained)


def test_pruning_follows_its_rule_and_spares_other_files(images, tmp_path):
    command = (
        "pretrain",
        images,
        *TINY,
        *"-b 48 --epochs 9 --keep-last 2 --keep-every 4 --knn-freq 0 --output-dir run".split(),
    )
    succeed(*command, "--max-steps", 3)
    for name in ("checkpoint_0000.pth.tar", "checkpoint_mine.pth.tar"):
        (tmp_path / "run" / name).write_text("the user's")
    succeed(*command)
    assert sorted(path.name[11:15] for path in tmp_path.glob("run/checkpoint_*")) == [
        "0000",
        "0003",
        "0007",
        "0008",
        "mine",
    ]


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path, good: None, "no such checkpoint"),
        (lambda path, good: path.write_bytes(good.read_bytes()[:100_000]), "cut short"),
        (lambda path, good: path.write_text("\n<!DOCTYPE html><title>403</title>"), "a web page"),
        (lambda path, good: torch.save(load(good) | {"format_version": 99}, path), "checkpoint format 99"),
        (lambda path, good: torch.save({"state_dict": RunsCode()}, path), "holds no model weights"),
        (lambda path, good: torch.save([1, 2], path), "holds no model weights"),
        (
            lambda path, good: torch.save({k: load(good)[k] for k in ("epoch", "arch", "state_dict")}, path),
            "--init-from",
        ),
    ],
)
def test_a_wrong_file_gets_one_line_with_its_name(images, pretrained, tmp_path, capsys, make, cause):
    make(tmp_path / "given.pth", pretrained / "last.pth.tar")
    line = refusal(capsys, "pretrain", images, "--resume", "given.pth")
    assert "given.pth" in line
    assert cause in line
    assert not (tmp_path / "code-ran").exists()


def test_the_wrong_arch_and_the_wrong_kind_are_named(images, pretrained, capsys):
    assert "last.pth.tar was trained with other settings: --arch convnet there, resnet18 here" in refusal(
        capsys, "pretrain", "--resume", pretrained, "-a", "resnet18"
    )
    succeed("lincls", "--pretrained", pretrained, *PROBE, "--output-dir", "probe")
    assert "probe/last.pth.tar is a linear probe's checkpoint" in refusal(
        capsys, "pretrain", images, "--resume", "probe"
    )
    assert "probe holds a linear probe's checkpoint" in refusal(
        capsys, "pretrain", images, *TINY, "--output-dir", "probe"
    )


def test_a_loss_that_is_not_finite_stops_the_run_before_any_save(images, tmp_path, capsys):
    command = ("pretrain", images, *TINY, "--lr", 1e30, "--output-dir", "run", "-p", 100)
    succeed(*command, "--max-steps", 1, "--knn-freq", 0)
    good = (tmp_path / "run/last.pth.tar").read_bytes()
    line = refusal(capsys, *command, status=1)
    assert "the loss is nan at step 2" in line
    assert "--lr" in line
    assert (tmp_path / "run/last.pth.tar").read_bytes() == good


def test_a_changed_recipe_is_refused_but_more_epochs_extend(images, paused, capsys):
    line = refusal(capsys, "pretrain", images, *TINY, "--output-dir", "run", "--lr", 0.5, "--mlp")
    assert "--lr 0.03 there, 0.5 here, --mlp False there, True here" in line
    assert "--resume run" in refusal(capsys, "pretrain", images, *TINY, "--output-dir", "run", "--epochs", 3)
    assert "--init-from" in refusal(capsys, "pretrain", "--resume", "run", "--lr", 0.5)
    for epochs in (3, 4):
        succeed("pretrain", "--resume", "run", "--epochs", epochs, "--device", "cpu")
        assert len(losses(paused)) == summary(paused)["step"] == 6 * epochs


def test_changed_data_is_refused_but_moved_data_goes_on(images, paused, pretrained, tmp_path, capsys):
    shutil.copytree(images, "moved")
    shutil.copy("moved/train/trouser/000.png", "moved/train/trouser/new.png")
    line = refusal(capsys, "pretrain", "moved", "--resume", "run")
    assert "train/trouser/new.png is new" in line
    assert "--init-from" in line
    os.remove("moved/train/trouser/new.png")
    succeed("pretrain", "moved", "--resume", "run", "--device", "cpu")
    assert_same_run(paused, pretrained)


def test_resuming_an_older_checkpoint_never_overwrites_later_work(images, paused, pretrained, tmp_path, capsys):
    older = paused / "checkpoint_0000.pth.tar"
    succeed("pretrain", "--resume", older, "--max-steps", 9, "--device", "cpu")
    assert "at step 8" in capsys.readouterr().out
    succeed("pretrain", "--resume", older, "--output-dir", "branch", "--device", "cpu")
    assert losses(tmp_path / "branch") == losses(pretrained)[6:]
    assert load(paused)["step"] == 9


def test_a_folder_with_someone_elses_files_is_refused(images, tmp_path, capsys):
    (tmp_path / "checkpoint_0000.pth.tar").write_text("precious")
    assert "holds checkpoint_0000.pth.tar but no run of ours" in refusal(
        capsys, "pretrain", images, *TINY, "--output-dir", "."
    )


def test_an_output_folder_that_cant_be_written(images, capsys):
    """Permissions don't stop root, but /proc does."""
    assert "can't write to /proc/run" in refusal(capsys, "pretrain", images, *TINY, "--output-dir", "/proc/run")


def test_out_of_memory_names_what_to_change(images, capsys, monkeypatch):
    """Past the two guards that would refuse this queue first."""
    monkeypatch.setattr("moco.config.resolve.check_limits", lambda *args, **kwargs: None)
    monkeypatch.setattr("moco.pretrain.memory.DeviceMemory.check", lambda *args: None)
    line = refusal(capsys, "pretrain", images, *TINY, "--moco-k", 2**50, status=1)
    assert "out of memory" in line
    assert "--moco-k" in line


def test_memory_and_open_files_stay_flat_over_5000_steps(images, tmp_path):
    code = """
import gc, os, sys, torch
from moco import api
from moco.engine.run import Run
log = Run.log_metrics
def watch(run, section, metrics):
    log(run, section, metrics)
    if section == "pretrain" and run.state.step in (1000, 5000):
        gc.collect()
        pages = int(open("/proc/self/statm").read().split()[1])
        print("seen", pages * os.sysconf("SC_PAGESIZE") >> 20, len(os.listdir("/proc/self/fd")), len(gc.get_objects()))
Run.log_metrics = watch
tiny = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
api.pretrain(sys.argv[1], backbone=tiny, image_size=4, batch_size=4, moco_k=8, epochs=420, max_steps=5000,
             print_freq=100, save_freq=10, knn_freq=40, keep_decoded=0, device="cpu")
"""
    output = finish(start("-c", code, images, env={"OMP_NUM_THREADS": "1"}))  # more would wait for busy cores
    early, late = ([int(word) for word in line.split()[1:]] for line in output.splitlines() if line.startswith("seen"))
    assert late[0] - early[0] < 16  # MiB
    assert late[1] == early[1]
    assert late[2] - early[2] < 500


def test_a_run_goes_on_after_its_loss_has_gained_a_metric(images, tmp_path, monkeypatch):
    command, loss = ("pretrain", images, *TINY, "-p", 2, "--output-dir", "run"), MoCoQueue.loss
    succeed(*command, "--max-steps", 3)
    monkeypatch.setattr(MoCoQueue, "loss", lambda *args: loss(*args) | {"extra": torch.tensor(7.0)})
    succeed(*command, "--max-steps", 6)
    assert [row.get("extra") for row in rows(tmp_path / "run") if "loss" in row] == [None, 7, 7]


def test_weights_beside_a_resume_are_refused(paused, pretrained, capsys):
    command = ("pretrain", "--resume", "run", "--init-from", pretrained, "--output-dir", "branch")
    assert "--init-from has no effect" in refusal(capsys, *command)
