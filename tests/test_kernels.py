"""The fast paths: right where they can run, compilable for an H100, and falling back where they can't."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, assert_same_run, finish, start, succeed
from PIL import Image
from test_views import CANVAS, RECIPES, noise
from torch import nn

from moco.data.decode import Decoder
from moco.data.gpu_jpeg import GpuJpeg
from moco.data.layouts import open_dataset
from moco.data.pixels import PixelStore
from moco.engine import executor, graph
from moco.kernels import choose, norm

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")


@needs_triton
def test_kernels_match_their_twins():
    """In a process of its own, since Triton decides on import whether it interprets."""
    env = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    assert " passed" in finish(
        start("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/kernel_checks.py", env=env)
    )


@needs_triton
def test_every_kernel_compiles_for_an_h100(monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from moco.kernels import norm_triton, views_triton

    compiled = set()

    def compile_only(kernel, *args, grid, warmup):
        values = dict(zip(kernel.arg_names, args, strict=True))
        constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
        signature = {name: "constexpr" if name in constants else mangle_type(value) for name, value in values.items()}
        assert triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32)).asm["cubin"]
        compiled.add(kernel.__name__)

    monkeypatch.setattr(JITFunction, "run", compile_only)
    x, (_, images) = torch.randn(4, 8, 4, 4, dtype=torch.bfloat16, requires_grad=True), noise(8, torch.uint8)
    for skip, relu in ((None, False), (None, True), (x, True)):
        norm_triton.grouped_norm(x, nn.BatchNorm2d(8), 2, skip, relu).sum().backward()
    for recipe in ("v1", "v2"):
        canvas = type(CANVAS)(224, CANVAS.mean, CANVAS.std, CANVAS.device, torch.bfloat16)
        views_triton.render(images, RECIPES[recipe].draw((0,), np.arange(8), images.sizes, 224), canvas)
    assert len(compiled) == 8


def test_without_triton_the_twin_serves_and_the_log_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "moco.kernels.norm_triton", raising=False)
    choice = choose.choose_norm.__wrapped__(torch.device("cuda"), torch.bfloat16, True)
    assert choice.function is norm.grouped_norm
    assert "Triton failed: ModuleNotFoundError" in choice.description


def refusing_capture(step):
    step()
    raise RuntimeError("operation not permitted when stream is capturing")


def idle_capture(step):
    figures = step()
    return lambda: figures


@pytest.mark.parametrize(
    ("capture", "warning"), [(lambda step: step, None), (refusing_capture, "not permitted"), (idle_capture, "differs")]
)
def test_trying_a_graph_leaves_no_trace_whatever_the_capture_does(
    images, pretrained, tmp_path, monkeypatch, capsys, capture, warning
):
    """A CPU has no graphs, so stand-ins take the place of the capture itself."""
    initialise = executor.Executor.__init__

    def with_graph(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        self._run = graph.GraphedStep(self._eager_step, self._state)

    monkeypatch.setattr(executor.Executor, "__init__", with_graph)
    monkeypatch.setattr(graph, "capture", capture)
    succeed("pretrain", images, *TINY, "--output-dir", "run")
    assert_same_run(tmp_path / "run", pretrained)
    said = capsys.readouterr().err
    assert warning in said if warning else "CUDA graph" not in said


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_batch_jpeg_decoder_leaves_odd_files_to_the_usual_one(tmp_path, device):
    ramp = np.linspace(0, 255, 80, dtype=np.uint8)
    picture = Image.fromarray(np.stack(np.broadcast_arrays(ramp[None], ramp[:48, None], ramp[None, ::-1]), 2))
    turned = Image.Exif()
    turned[0x0112] = 6
    for name, image, options in (
        ("a", picture, {}),
        ("b", picture, {"exif": turned}),
        ("c", picture.convert("CMYK"), {}),
        ("d", picture.rotate(180), {}),
    ):
        image.save(tmp_path / f"{name}.jpg", **options)
    whole = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "e.jpg").write_bytes(whole[:-200])
    (tmp_path / "f.jpg").write_bytes(
        whole.replace(b"\xff\xc4\x00\x1f\x00", b"\xff\xc4\x00\x1f\x0f")
    )  # a bad table, found only in decoding
    source, decoder, device = open_dataset(tmp_path).source, Decoder(), torch.device(device)
    batch_decoder = GpuJpeg(decoder, device)
    assert batch_decoder.why_not() is None
    store = PixelStore(source, decoder, device, 2, batch_decoder)
    assert batch_decoder.decode(source, list(range(6)), store._pool).keys() == {0, 3}
    loaded = store.load(np.arange(6))
    assert loaded.unreadable.keys() == {4, 5}
    for index, (offset, height, width) in enumerate(loaded.images.table[:4].tolist()):
        got = loaded.images.pixels[offset : offset + 3 * height * width].view(height, width, 3).cpu().numpy()
        assert np.abs(got.astype(int) - decoder.load(source, index)).mean() < 2
