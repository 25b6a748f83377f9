"""Ranks, who may print, and every way to launch."""

import builtins
import inspect
import logging
import socket
import sys
import time
from dataclasses import fields

import pytest
import torch
from helpers import ROOT, TINY, finish, losses, refusal, start, succeed, summary, torchrun

from common import dist, hardware
from common.errors import UsageError
from common.options import flag
from common.ranks import Placement, find_address, find_placement
from moco.config.lincls import LinclsOptions
from moco.methods.table import PretrainOptions

SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
    "SLURM_STEP_NUM_TASKS": "9",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),1",
}
MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in (("RANK", "3"), ("SIZE", "4"), ("LOCAL_RANK", "1"), ("LOCAL_SIZE", "2"))
}
TORCHRUN = {"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "x"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, Placement()),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, Placement()),  # sbatch without srun
        (SRUN, Placement(5, 9, 1, 4, "SLURM")),
        (SRUN | MPI, Placement(3, 4, 1, 2, "Open MPI")),
        (SRUN | MPI | TORCHRUN, Placement(6, 8, 2, 4, "torchrun")),
    ],
)
def test_the_innermost_launcher_decides(env, expected):
    assert find_placement(env) == expected


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[07-09,12],big1", "gpu07"), ("a1,b[2-3]", "a1"), ("r[1-2]n[03-04]", "r1n03")]
)
def test_slurm_ranks_agree_on_the_first_node_and_jobs_on_different_ports(nodes, first):
    jobs = [SRUN | {"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": job} for job in ("41", "42")]
    addresses = [find_address(find_placement(env), env) for env in jobs]
    assert addresses[0].startswith(f"tcp://{first}:")
    assert addresses[0] != addresses[1]


def test_mpi_on_several_nodes_needs_an_address():
    with pytest.raises(UsageError, match="--dist-url"):
        find_address(find_placement(MPI), MPI)


@pytest.mark.parametrize(
    ("gpus", "gpu", "placement", "index"),
    [
        (4, None, Placement(6, 8, 2, 4, "torchrun"), 2),
        (1, None, Placement(3, 4, 3, 4, "SLURM"), 0),
        (4, 3, Placement(), 3),
    ],
)
def test_each_rank_takes_its_own_gpu(monkeypatch, gpus, gpu, placement, index):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert hardware.choose_device("auto", gpu, placement) == torch.device("cuda", index)
    with pytest.raises(UsageError, match="sees only"):
        hardware.choose_device("auto", None, Placement(7, 8, 7, 8, "spawn"))


@pytest.mark.parametrize(
    ("env", "speaks"),
    [
        ({}, True),
        ({"RANK": "0", "LOCAL_RANK": "1"} | MPI, True),
        ({"RANK": "4", "LOCAL_RANK": "0"}, False),
        ({"LOCAL_RANK": "0"} | SRUN, True),
        ({"LOCAL_RANK": "1"}, False),
        (MPI, False),
        (SRUN, False),
    ],
)
def test_rank_zero_helpers_work_before_any_process_group(monkeypatch, caplog, recwarn, env, speaks):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    caplog.set_level(logging.DEBUG, "rank_zero")
    line = inspect.currentframe().f_lineno
    dist.rank_zero_debug("a %s", "detail")
    dist.rank_zero_info("news")
    dist.rank_zero_warn("careful")
    dist.rank_zero_deprecation("old")
    said = [(r.pathname, r.lineno - line, r.getMessage()) for r in caplog.records]
    said += [(w.filename, w.lineno - line, w.category) for w in recwarn]
    expected = ["a detail", "news", dist.RunWarning, dist.RankZeroDeprecationWarning]
    assert said == [(__file__, offset, what) for offset, what in enumerate(expected, 1)] * speaks
    assert dist.rank_zero_only(lambda x: x + 1)(1) == (2 if speaks else None)


def test_print_is_silenced_off_rank_zero_and_then_restored(capsys):
    original = builtins.print
    with dist._print_suppressed():
        print("hidden", flush=True)
        print("shown", file=sys.stderr, flush=True)
    assert tuple(capsys.readouterr()) == ("", "shown\n")
    assert builtins.print is original


def use_collectives_then_fail_on_the_last_rank():
    print(f"hello from {dist.rank()}", flush=True)
    rows = torch.arange(12.0).view(6, 2)
    for seed in range(20):
        order = torch.randperm(6, generator=torch.Generator().manual_seed(seed))
        assert torch.equal(dist.permute(rows[dist.share(6)], order), rows[order][dist.share(6)])
    assert torch.equal(dist.all_gather(rows[dist.share(6)]), rows)
    assert dist.from_rank_zero(dist.rank, "") == 0
    assert dist.start_host_max(dist.rank(), purpose="")() == [2]
    time.sleep(3 * (dist.rank() == 1))
    dist.barrier("to wake up")
    if dist.rank() == 2:
        raise KeyError("only here")


@pytest.mark.slow
def test_three_ranks_print_once_name_the_late_one_and_show_any_ranks_error():
    code = (
        "from common import dist; import test_dist; raise SystemExit(dist.launch(test_dist.impatient, "
        "dist.LaunchOptions(device='cpu', nprocs=3, dist_url='file://store')))"
    )
    output = finish(start("-c", code, env={"PYTHONPATH": f"{ROOT}:{ROOT}/tests:{ROOT}/tests/common"}), status=1)
    assert [line for line in output.splitlines() if "hello" in line] == ["hello from 0"]
    assert "rank 0 is waiting for rank 1 to wake up" in output
    assert "rank 2: Traceback" in output
    assert "KeyError: 'only here'" in output


def impatient():
    dist._job.rendezvous.patience = 0.5
    time.sleep(2)  # its watcher has to wake from the longer sleep first
    use_collectives_then_fail_on_the_last_rank()


@pytest.mark.parametrize(("rank", "whom"), [(0, "rank 1 to join"), (1, "rank 0 to listen at 127.0.0.1")])
def test_a_rank_left_alone_says_for_whom_it_waits_and_times_out(capfd, port, rank, whom):
    options = dist.LaunchOptions(
        device="cpu", world_size=2, rank=rank, dist_url=f"tcp://127.0.0.1:{port}", dist_timeout=2
    )
    assert dist.launch(print, options) == 1
    waiting, gave_up = capfd.readouterr().err.splitlines()
    assert f"is waiting for {whom}" in waiting
    assert f"timed out after 2 s waiting for {whom}" in gave_up


def test_a_taken_port_gets_a_plain_line(images, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(
            capsys, "pretrain", images, "--world-size", 2, "--rank", 0, "--dist-url", f"tcp://127.0.0.1:{port}"
        )
    assert f"can't listen on port {port}" in line


def test_no_flag_is_a_prefix_of_one_of_torchruns():
    from torch.distributed.run import get_args_parser

    ours = {flag(spec.name) for cls in (PretrainOptions, LinclsOptions) for spec in fields(cls)}
    theirs = get_args_parser()._option_string_actions
    assert not [name for name in ours for other in theirs if other.startswith(name)]


MAIN = ROOT / "main_moco.py"


def assert_as_one_process(folder, pretrained, output):
    assert losses(folder) == pytest.approx(losses(pretrained), rel=1e-4)
    assert summary(folder)["knn_top1"] == summary(pretrained)["knn_top1"]
    assert output.count("run folder") == 1


def test_nprocs_gives_one_process_s_losses(images, pretrained, tmp_path):
    output = finish(start(MAIN, images, *TINY, "--nprocs", 2, "--output-dir", "run"))
    assert_as_one_process(tmp_path / "run", pretrained, output)


def test_torchrun_gives_one_process_s_losses(images, pretrained, tmp_path, port):
    output = finish(start(*torchrun(port, MAIN, images, *TINY, "--multiprocessing-distributed", "--output-dir", "run")))
    assert_as_one_process(tmp_path / "run", pretrained, output)


def test_two_nodes_of_two_processes_need_no_shared_run_folder(images, tmp_path, port):
    command = (images, *TINY, "-b", 16, "--bn-groups", 4, "--output-dir", "run")
    succeed("pretrain", *command)
    nodes = []
    for rank in range(2):
        (tmp_path / f"node{rank}").mkdir()
        launch = ("--nprocs", 2, "--world-size", 2, "--rank", rank, "--dist-url", f"tcp://127.0.0.1:{port}")
        nodes.append(start(MAIN, *command, *launch, cwd=tmp_path / f"node{rank}"))
    assert_as_one_process(tmp_path / "node0/run", tmp_path / "run", "".join(map(finish, nodes)))
    assert not any((tmp_path / "node1").iterdir())


@pytest.mark.parametrize("launcher", ["SLURM", "Open MPI"])
def test_a_job_starts_from_a_launchers_variables_alone(images, pretrained, tmp_path, port, launcher):
    def variables(rank):
        if launcher == "SLURM":
            return {
                "SLURM_PROCID": rank,
                "SLURM_NODEID": rank,
                "SLURM_STEP_NUM_TASKS": "2",
                "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
                "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
                "SLURM_JOB_ID": str(port),
            }
        return dict(zip(MPI, (rank, "2", rank, "2"), strict=True)) | {"PMIX_NAMESPACE": str(port)}

    ranks = [start(MAIN, images, *TINY, "--output-dir", "run", env=variables(rank)) for rank in "01"]
    output = "".join(map(finish, ranks))
    assert_as_one_process(tmp_path / "run", pretrained, output)
    assert f"started by {launcher}" in output


def test_every_rank_s_refusal_is_one_line(images):
    (line,) = finish(start(MAIN, images, *TINY, "-b", 9, "--bn-groups", 3, "--nprocs", 2), status=2).splitlines()
    assert "2 devices can't hold --bn-groups 3" in line


@pytest.mark.slow
def test_default_groups_adapt_to_the_devices_and_the_run_keeps_them(tmp_path, capfd):
    from moco.demo import DATA

    command = ("pretrain", DATA, *TINY, "-b", 96, "--knn-freq", 0)
    succeed(*command, "--nprocs", 2, "--max-steps", 1)
    assert "3 BatchNorm groups can't be shared out equally here, so this run has 2" in capfd.readouterr().out
    succeed(*command, "--max-steps", 2)
    assert "2 groups of 48" in capfd.readouterr().out
    (folder,) = (tmp_path / "runs").iterdir()
    assert summary(folder)["restarts"] == 1
