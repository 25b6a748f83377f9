"""What only a pretend GPU can be made to do: run out of memory, be another model, or fail a capture on request.

test_pretend_gpu.py runs these, in a process that has the stand-in.
"""

import gc
import random
import re
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    PROBE,
    TINY,
    assert_same_run,
    fashion,
    finish,
    load,
    losses,
    refusal,
    start,
    succeed,
    summary,
    wait_until,
    write_folder,
)
from PIL import Image
from pretend_gpu import gpu
from torch import nn

from common import dist, hardware
from common.ranks import Placement
from moco import demo
from moco.config.resolve import Settings
from moco.config.spec import EncoderSpec
from moco.engine import graph
from moco.engine.executor import Executor
from moco.engine.optim import optimizers
from moco.engine.step import seed_step
from moco.evaluate.features import Extractor
from moco.images import routing
from moco.images.order import Order
from moco.kernels import choose, norm_triton, views, views_triton
from moco.methods.queue import MoCoQueue
from moco.methods.table import QueueOptions
from moco.pretrain import memory
from moco.pretrain.monitor import Monitor
from moco.samples.data import open_data

CUDA = torch.device("cuda", 0)
RUN = (*TINY, *"--device cuda --image-size 8 -b 8 --lr 0.003 --knn-freq 0".split())
PLAIN = (*RUN, "--no-fast-path")  # much quicker here


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("data") / "few", fashion(classes=2, train=4, val=2))


@pytest.fixture(autouse=True)
def without_timing_a_dry_run(monkeypatch):
    """A ResNet-50 in emulated half precision would take minutes."""
    monkeypatch.setattr("moco.pretrain.budget._pass_seconds", lambda *args: 1.0)


# The stand-in fails where CUDA would


def test_a_graph_keeps_the_hosts_values_and_reads_the_devices_anew():
    x, on_host, total = torch.ones(2, device=CUDA), torch.tensor(1.0), torch.zeros(2, device=CUDA)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        total += x * on_host
    assert total.tolist() == [0, 0]
    x.fill_(3), on_host.fill_(100)
    captured.replay()
    assert total.tolist() == [3, 3]


@pytest.mark.parametrize(
    "wait", [float, torch.Tensor.cpu, torch.Tensor.tolist, lambda x: x[x > 0], lambda x: torch.ones(1).to(CUDA)]
)
def test_a_capture_forbids_waiting(wait):
    x = torch.ones(1, device=CUDA)
    with pytest.raises(RuntimeError, match="during capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(x)
    torch.cuda.set_stream(gpu.default_stream)


def test_devices_dont_mix_and_memory_runs_out():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=CUDA) + torch.ones(2)
    with pytest.raises(TypeError, match="to numpy"):
        np.asarray(torch.ones(2, device=CUDA))
    gpu.capacity = gpu.allocated + 1000
    kept = torch.ones(200, device=CUDA)
    with pytest.raises(torch.OutOfMemoryError):
        kept + 1


def test_streams_must_wait_for_each_other():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(2, device=CUDA)
    with pytest.raises(RuntimeError, match="may still be writing"):
        x + 1
    torch.cuda.current_stream().wait_stream(side)
    x + 1
    del x
    assert "may still use it" in gpu.faults.pop()


# The graph


class Follower(nn.Module):
    """Like MoCo in its first step: a copy follows a layer that it equals, beside a buffer that changes far more."""

    def __init__(self, fault):
        super().__init__()
        self.layer, self.copy, self.fault, self.remembered = nn.Linear(4, 4), nn.Linear(4, 4), fault, None
        self.copy.requires_grad_(False).load_state_dict(self.layer.state_dict())
        self.register_buffer("queue", torch.zeros(4))

    def loss(self, x, momentum):
        if self.fault == "momentum" and torch.cuda.is_current_stream_capturing():
            momentum = self.remembered
        elif self.fault == "momentum":
            self.remembered = float(momentum)
        if self.fault == "wait":
            float(x.sum())
        self.copy.weight.lerp_(self.layer.weight.detach(), 1 - momentum)
        self.queue += 1000
        return {"loss": self.layer(x).square().mean()}


def trained(fault, *, with_graph):
    torch.manual_seed(0)
    model, x = Follower(fault).to(CUDA), torch.randn(3, 4).to(CUDA)
    optimizer = optimizers.make_optimizer("lars", [{"params": list(model.parameters())}], 0.9, 0)
    if fault == "lr":
        optimizer.param_groups[0]["lr"] = 0.0
    executor = Executor(model, optimizer, "fp32", no_graph_because="" if with_graph else "plain")
    for lr, momentum in ((0.0, 0.9), (1.0, 0.8), (2.0, 0.7), (3.0, 0.6)):
        executor.step([x, torch.full((), momentum, device=CUDA)], [lr])
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    ("fault", "warning"),
    [("", ""), ("lr", "in the trained weights"), ("momentum", "in the frozen weights"), ("wait", "during capture")],
)
def test_a_graph_is_used_only_if_it_is_right_and_trying_it_leaves_no_trace(recwarn, fault, warning):
    replays = gpu.replays
    got, want = (trained(fault, with_graph=with_graph) for with_graph in (True, False))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    said = [str(caught.message) for caught in recwarn if "CUDA graph" in str(caught.message)]
    assert [warning in text for text in said] == ([True] if fault else [])
    assert (gpu.replays - replays == 1 + 4) == (not fault)


DRAWS = {
    "device": lambda x: torch.rand_like(x),
    "device, and a wait": lambda x: torch.rand_like(x) + 0 * float(x.sum()),
    # These are too slight for the trial's comparison to notice.
    "torch": lambda x: 1 + 0.001 * torch.rand(()),
    "numpy": lambda x: 1 + 0.001 * np.random.rand(),
    "python": lambda x: 1 + 0.001 * random.random(),
}


class Masked(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.first, self.last, self.draw = nn.Linear(4, 4), nn.Linear(4, 4), draw

    def loss(self, x):
        return {"loss": self.last(self.first(x * self.draw(x))).square().mean()}


def with_and_without_a_graph(draw, settings):
    """Trains alike both ways, with each step's weight decays and frozen groups. Returns the number of replays."""
    replays, results = gpu.replays, []
    for reason in ("", "plain"):
        torch.manual_seed(0)
        model, x = Masked(draw).to(CUDA), torch.randn(3, 4).to(CUDA)
        groups = [{"params": list(layer.parameters())} for layer in model.children()]
        executor = Executor(model, optimizers.make_optimizer("adamw", groups, 0.9, 0), "fp32", no_graph_because=reason)
        for step, (weight_decays, frozen) in enumerate(settings):
            seed_step(0, step)
            executor.step([x], [0.1, 0.1], weight_decays, frozen)
        results.append({name: tensor.cpu() for name, tensor in model.state_dict().items()})
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return gpu.replays - replays


@pytest.mark.parametrize("source", DRAWS)
def test_a_graph_draws_what_plain_launches_draw_or_is_given_up(recwarn, source):
    replays = with_and_without_a_graph(DRAWS[source], [(None, ())] * 3)
    said = [str(caught.message) for caught in recwarn if "CUDA graph" in str(caught.message)]
    if source == "device":
        assert (replays, said) == (1 + 3, [])
    else:
        assert replays == 0
        assert [("during capture" if "wait" in source else "on the host") in text for text in said] == [True]


def test_a_graph_is_captured_anew_when_a_group_thaws_or_its_weight_decay_changes():
    settings = [([0, 0], [1]), ([0, 0], [1]), ([0, 0], []), ([0, 0], []), ([0.5, 0], []), ([0.5, 0], [])]
    assert with_and_without_a_graph(lambda x: 1, settings) == 3 + 6  # each capture is tried once


@pytest.mark.parametrize("version", ["2.11.0", "2.14.0"])
def test_a_failed_capture_gives_its_pool_back_once(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    gc.collect()
    x, pools = torch.ones(1000, device=CUDA), set(gpu.pools)
    with pytest.raises(RuntimeError, match="during capture"):
        graph.capture(lambda: float((x + 1).sum()))
    gc.collect()
    assert set(gpu.pools) == pools
    assert torch.cuda.current_stream() is gpu.default_stream


# The kernels' checks


def test_the_views_are_checked_at_the_runs_own_size_and_precision(few, monkeypatch, capsys):
    def wrong_in_one_case(images, rows, canvas):
        plain = replace(canvas, device=torch.device("cpu"))
        right = views.render(replace(images, pixels=images.pixels.cpu().float()), rows, plain).to(canvas.device)
        return right + 0.05 * (canvas.size == 12 and canvas.dtype == torch.bfloat16)

    monkeypatch.setattr(views_triton, "render", wrong_in_one_case)
    for size, precision, is_off in ((12, "fp32", False), (10, "bf16", False), (12, "bf16", True)):
        succeed("pretrain", few, *RUN, "--image-size", size, "--precision", precision, "--dry-run")
        assert ("views      plain PyTorch (Triton is off by" in capsys.readouterr().out) == is_off
    choose.choose_render.cache_clear()


def test_without_a_fusion_that_is_off_or_switched_off_the_rest_stay_on(few, short_resnet, monkeypatch, capsys):
    kernel = norm_triton.grouped_norm

    def forgetful(*args, **kwargs):
        y = kernel(*args, **kwargs)
        if hasattr(y, "fork"):
            y.fork = y.detach() + 0 * y
        return y

    def speed_ups():
        choose.choose_norm.cache_clear(), choose.choose_conv.cache_clear()
        succeed("pretrain", few, *RUN, "-a", "resnet18", "--dry-run")
        choose.choose_norm.cache_clear(), choose.choose_conv.cache_clear()
        return re.search(r"; Triton\nspeed-ups +(.*)", capsys.readouterr().out)[1]

    monkeypatch.setenv("MOCO_WITHOUT", "stem-pool,space-to-depth")
    assert speed_ups() == "residual-gradient, no stem-pool (MOCO_WITHOUT), no space-to-depth (MOCO_WITHOUT)"
    monkeypatch.delenv("MOCO_WITHOUT")
    monkeypatch.setattr(norm_triton, "grouped_norm", forgetful)
    assert re.fullmatch(r"no residual-gradient \(.* is off by .*\), stem-pool, space-to-depth", speed_ups())


def test_the_fusions_spare_a_resnet_its_pooling_and_its_sums_of_gradients(few, short_resnet, monkeypatch):
    def launches(without):
        monkeypatch.setenv("MOCO_WITHOUT", without)
        command = ("pretrain", few, *RUN, "-a", "resnet18", "--method", "v3", "--moco-mlp-dim", 8, "-b", 4)
        counts, step = [], Executor.step

        def counted(executor, *args):
            executor._graph = None
            gpu.launches.clear()
            metrics = step(executor, *args)
            counts.append(gpu.launches.copy())
            return metrics

        with monkeypatch.context() as patch:
            patch.setattr(Executor, "step", counted)
            choose.choose_norm.cache_clear()
            succeed(*command, "--max-steps", 1, "--output-dir", without or "all")
        choose.choose_norm.cache_clear()
        return counts[0], load(Path(without or "all"))["optimizer"]["state"]

    (fused, got), (apart, want) = launches(""), launches("stem-pool,residual-gradient")
    assert (fused["max_pool2d_with_indices"], apart["max_pool2d_with_indices"]) == (0, 4)
    assert apart["add"] + apart["add_"] - fused["add"] - fused["add_"] == 2 * 2  # two blocks, in two directions
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-3)


def test_the_demo_passes_no_fast_path_on_to_its_probes(few, monkeypatch, capsys):
    monkeypatch.setattr(demo, "DATA", few)
    gpu.launches.clear()
    succeed("demo", *PLAIN, "--epochs", 1)
    assert capsys.readouterr().out.count("views      plain PyTorch (--no-fast-path)") == 3
    assert "_crop" not in gpu.launches


# Memory


def test_running_out_of_memory_in_an_evaluation_loses_nothing(images, tmp_path, monkeypatch, capsys):
    command = ("pretrain", images, *PLAIN, "--knn-freq", 1, "--output-dir")
    check = Monitor.check

    def on_a_full_device(monitor, **options):
        if monitor.run.state.step:
            gpu.capacity = gpu.allocated
        return check(monitor, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "check", on_a_full_device)
        assert "out of memory" in refusal(capsys, *command, "run", status=1)
    assert load(tmp_path / "run")["step"] == 6
    gpu.become("H100")
    succeed(*command, "run")
    succeed(*command, "whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("is_short", [False, True])
def test_an_evaluation_gets_the_graphs_memory_where_that_is_short(few, tmp_path, monkeypatch, capsys, is_short):
    gc.collect()
    before, pools, close = len(gpu.pools), [], Executor.make_room

    def make_room(executor):
        if is_short:
            gpu.capacity = int(1.5 * gpu.allocated)
        close(executor)
        gpu.become("H100")
        pools.append(len(gpu.pools) - before)

    monkeypatch.setattr(Executor, "make_room", make_room)
    monkeypatch.setattr(Monitor, "check", lambda *args, **options: [])
    succeed("pretrain", few, *RUN, "-b", 4, "--knn-freq", 1, "--max-steps", 3, "--output-dir", "run")
    assert pools == ([0, 0, 0] if is_short else [0, 1, 1])
    assert "CUDA graph" not in capsys.readouterr().err


def test_the_feed_holds_less_with_micro_batches_and_makes_the_same_views(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    np.savez("large.npz", x_train=rng.integers(0, 256, (80, 24, 24, 3), np.uint8))

    def on_the_host(images, rows, canvas):  # the interpreter would take minutes
        plain = replace(canvas, device=torch.device("cpu"))
        return views.render(replace(images, pixels=images.pixels.cpu().float()), rows, plain).to(canvas.device)

    monkeypatch.setattr(routing, "choose_render", lambda *args: choose.Choice(on_the_host, "Triton"))
    peaks, seen, begun, submit = {}, {}, weakref.WeakSet(), ThreadPoolExecutor.submit
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *args: begun.add(future := submit(*args)) or future)
    for parts in (1, 4):
        options = QueueOptions(data="large.npz", image_size=32, keep_decoded=0, precision="fp32")
        settings = Settings(options, EncoderSpec.of(vars(options)))
        data = open_data(settings)
        gc.collect()
        gpu.peak, gpu.peak_pinned, before = gpu.allocated, 0, gpu.allocated
        with data.feed(settings, reused=True, parts=parts) as feed:
            seen[parts] = []
            for batch in feed.training(Order(data.samples.train, 16, 0, True), range(5), MoCoQueue.view_plans(options)):
                seen[parts].append([*(view.cpu() for view in batch.views), batch.indices, batch.shuffle])
                wait(begun)  # lets the feed get as far ahead as it will
        del batch
        peaks[parts] = (gpu.peak - before) / (2 * 16 * 3 * 32 * 32 * 4), gpu.peak_pinned / (16 * 3 * 24 * 24)
    torch.testing.assert_close(seen[4], seen[1], rtol=0, atol=1e-5)
    assert peaks[4][0] < 3.7 < peaks[1][0]  # batches on the device
    assert peaks[4][1] < 0.3 and peaks[1][1] >= 1  # batches of pixels in pinned memory


def test_cached_features_are_held_once_and_in_half_precision(images, pretrained, monkeypatch):
    extract, peaks = Extractor.extract, {}

    def measured(extractor, network, indices, label, **options):
        gpu.peak = before = gpu.allocated
        wide = nn.Sequential(network, nn.Flatten(), nn.ConstantPad1d((0, 2**16 - 128), 0))
        extract(extractor, wide, indices, label, **options)
        peaks[label] = (gpu.peak - before) / (len(indices) * 2**16)
        return extract(extractor, network, indices, label, **options)

    monkeypatch.setattr(Extractor, "extract", measured)
    flags = "--device cuda --no-fast-path --precision bf16 --cache-features -b 2 --epochs 1".split()
    succeed("lincls", "--pretrained", pretrained, *PROBE, *flags)
    assert 2 <= peaks["training images"] < 2.5  # bytes for each number


def test_fine_tuning_has_the_fused_norm(few, pretrained, tmp_path, capsys):
    command = ("lincls", few, "--pretrained", pretrained, *PROBE, "--device", "cuda", "--finetune", "--image-size", 8)
    gpu.launches.clear()
    succeed(*command, "--output-dir", "fast")
    assert "one group; Triton" in capsys.readouterr().out
    assert gpu.launches["norm_input_gradient"] >= 3
    succeed(*command, "--no-fast-path", "--output-dir", "plain")
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), abs=0.01)


# Other GPUs


@pytest.mark.parametrize(("model", "precision"), [("H100", "bf16"), ("T4", "fp16"), ("V100", "fp16")])
def test_auto_precision_uses_the_tensor_cores(few, capsys, model, precision):
    gpu.become(model)
    succeed("pretrain", few, *PLAIN, "--precision", "auto", "--max-steps", 1)
    assert f"); {precision}, channels-last" in capsys.readouterr().out
    if model != "H100":
        assert "has no bf16" in refusal(capsys, "pretrain", few, *PLAIN, "--precision", "bf16")
        assert hardware.memory_format(CUDA, "fp32") == torch.contiguous_format


@pytest.mark.parametrize(("model", "build"), [("V100", "for CUDA 12.6"), ("H100", "for a newer CUDA")])
def test_a_gpu_that_torch_has_no_kernels_for_gets_one_line(few, capsys, model, build):
    gpu.become(model, has_kernels=False)
    line = refusal(capsys, "pretrain", few, *PLAIN)
    assert gpu.name in line
    assert f"install torch and torchvision built {build}" in line
    succeed("pretrain", few, *PLAIN, "--device", "cpu", "--dry-run")


def test_gpus_that_are_not_there_are_named(few, capsys):
    assert "--gpu 2, but PyTorch sees only 2 CUDA devices" in refusal(capsys, "pretrain", few, *PLAIN, "--gpu", 2)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """4,096 rows, which all name one photo."""
    folder = tmp_path_factory.mktemp("photos")
    Image.effect_noise((300, 300), 60).convert("RGB").save(folder / "photo.jpg")
    (folder / "list.txt").write_text("photo.jpg\n" * 4096)
    return folder / "list.txt"


@pytest.mark.parametrize(
    ("model", "flags", "advice"),
    [
        ("T4", "--config mocov2", None),
        ("T4", "--config mocov2 --precision fp32", "--micro-batches 2 should fit"),
        ("H100", "--config mocov3", "--micro-batches 4 should fit"),
        ("T4", "--config mocov2 --image-size 640", "add devices, or lower --batch-size"),
    ],
)
def test_a_recipe_that_does_not_fit_names_the_micro_batches_that_would(photos, capsys, model, flags, advice):
    gpu.become(model)
    succeed("pretrain", photos, *flags.split(), "--no-fast-path", "--keep-decoded", 0, "--dry-run")
    said = [line for line in capsys.readouterr().err.splitlines() if "GiB" in line]
    assert [advice in line for line in said] == ([True] if advice else [])


def test_running_out_of_memory_in_such_a_recipe_repeats_the_advice(images, capsys, monkeypatch):
    monkeypatch.setattr(memory, "_RESERVE", 0)
    command = ("pretrain", images, *PLAIN, "-b", 48, "--bn-groups", 8, "--image-size", 96)
    gc.collect()
    gpu.capacity = gpu.allocated + 75 * 2**20
    parts = re.search(r"--micro-batches (\d) should fit", refusal(capsys, *command, status=1))[1]
    gc.collect()
    succeed(*command, "--micro-batches", parts)


@pytest.mark.parametrize(("model", "batch"), [("H100", 256), ("T4", 128)])
def test_auto_takes_a_batch_that_fits(photos, capsys, model, batch):
    gpu.become(model)
    flags = "--config auto -a resnet50 --precision fp32 --no-fast-path --keep-decoded 0 --dry-run".split()
    succeed("pretrain", photos, *flags)
    log = capsys.readouterr()
    assert f"--batch-size {batch} " in log.out
    assert "GiB" not in log.err


@pytest.mark.parametrize(("flags", "threads"), [((), "12 CPU threads"), (("-j", 32), "4 CPU threads, and ordinary")])
def test_eight_ranks_decode_on_their_cores_unless_j_is_given(photos, monkeypatch, capsys, flags, threads):
    monkeypatch.setattr(dist, "placement", lambda: Placement(0, 8, 0, 8))
    monkeypatch.setattr(hardware, "cores_for", lambda placement: 96 // placement.local_size)
    succeed("pretrain", photos, *RUN, "--keep-decoded", 0, "--dry-run", *flags)
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("views"))
    assert f"decoded on {threads}" in line
    assert ("nvJPEG" in line) == bool(flags)


# Two ranks


@pytest.mark.parametrize("method", ["--moco-k 20 --mask-own-keys", "--method v3 --moco-mlp-dim 16 --optimizer lars"])
def test_two_gpus_agree_with_one_and_never_wait_in_a_step(few, tmp_path, method):
    command = ("pretrain", few, *RUN, *method.split(), "--output-dir")
    log = finish(start("-m", "pretend_gpu.command", *command, "two", "--multiprocessing-distributed"))
    assert "2 x cuda" in log
    assert "plain PyTorch" not in log
    succeed(*command, "one", "--no-fast-path")
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=0.02)
    assert summary(tmp_path / "two")["finished"]


def test_two_gpus_stop_at_one_saved_step(images, tmp_path):
    flags = ("--epochs", 10_000, "--save-minutes", 0.01, "--nprocs", 2, "--output-dir", "run")
    process = start("-m", "pretend_gpu.command", "pretrain", images, *PLAIN, "--method", "v3", *flags)
    wait_until(lambda: len(losses(tmp_path / "run")) >= 3, process)
    process.terminate()
    log = finish(process, 128 + signal.SIGTERM)
    assert f"saved at step {len(losses(tmp_path / 'run'))} " in log
