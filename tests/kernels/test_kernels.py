"""The fast paths: right where they can run, compilable for GPUs, and falling back where they can't."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, finish, load, losses, start, succeed
from PIL import Image
from test_views import CANVAS, RECIPES, noise
from torch import nn

from moco.images.decode import Decoder
from moco.images.gpu_jpeg import GpuJpeg
from moco.images.pixels import PixelStore
from moco.kernels import checks, choose, conv, norm, orthogonal
from moco.samples.layouts import read_samples

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")


@pytest.mark.slow
@needs_triton
def test_kernels_match_their_twins():
    """In a process of its own, since Triton decides on import whether it interprets."""
    env = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    assert " passed" in finish(
        start("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/kernels/kernel_checks.py", env=env)
    )


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(("capability", "dtype"), [(90, torch.bfloat16), (75, torch.float16)], ids=["H100", "T4"])
def test_every_kernel_compiles(monkeypatch, capability, dtype):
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
        assert triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32)).asm[
            "cubin"
        ]
        compiled.add(kernel.__name__)

    monkeypatch.setattr(JITFunction, "run", compile_only)
    x, (_, images) = torch.randn(4, 8, 4, 4, dtype=dtype, requires_grad=True), noise(8, torch.uint8)
    for skip, relu, pool in ((None, False, False), (None, True, False), (x, True, False), (None, True, True)):
        y = norm_triton.grouped_norm(x, nn.BatchNorm2d(8), 2, skip, relu, pool, fork=True)
        (y * norm.forked(y)).sum().backward()
    norm_triton.grouped_norm(x.detach(), nn.BatchNorm2d(8).requires_grad_(False), 2, None, True, pool=True)
    for recipe in ("v1", "v2"):
        canvas = type(CANVAS)(224, CANVAS.mean, CANVAS.std, CANVAS.device, dtype)
        views_triton.render(images, RECIPES[recipe].draw((0,), np.arange(8), images.sizes, 224), canvas)
    assert len(compiled) == 9


def test_without_triton_the_twin_serves_and_the_log_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in ("norm_triton", "norm_triton_programs"):
        monkeypatch.delitem(sys.modules, f"moco.kernels.{name}", raising=False)
        monkeypatch.delattr(f"moco.kernels.{name}", raising=False)
    choice = choose.choose_norm.__wrapped__(torch.device("cuda"), torch.bfloat16, True)
    assert choice.function is norm.grouped_norm
    assert "Triton failed: ModuleNotFoundError" in choice.description


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("kernel", "channels", "size", "stride", "shape"),
    [
        *((conv.small_maps, 64, 3, 1, (side, side)) for side in (1, 2, 3, 4, 7, 14, 16)),
        *((conv.space_to_depth, channels, 7, 2, (12, 8)) for channels in (1, 3, 4)),
    ],
)
def test_rearranged_convolutions_are_the_same_sums(monkeypatch, layout, kernel, channels, size, stride, shape):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, 5, size, stride, size // 2, bias=False).double().to(memory_format=layout)
    x = torch.randn(32, channels, *shape, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()
    monkeypatch.setattr(conv, "convolve", None)  # it must not fall back
    results = [[y, *torch.autograd.grad(y.sin().sum(), [x, layer.weight])] for y in (kernel(x, layer), layer(x))]
    torch.testing.assert_close(*results, rtol=0, atol=1e-11)


@pytest.mark.parametrize("kernel", [conv.small_maps, conv.space_to_depth])
@pytest.mark.parametrize("odd", [{"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"stride": 3}, {}])
def test_other_convolutions_stay_as_they_are(kernel, odd):
    for size, stride, shape in ((3, 1, (4, 4)), (3, 1, (4, 5)), (7, 2, (9, 9)), (7, 2, (8, 8))):
        layer = nn.Conv2d(64, 4, size, **{"stride": stride, "padding": size // 2, "bias": not odd} | odd)
        x = torch.randn(32, 64, *(side + 6 * ("dilation" in odd) for side in shape))
        torch.testing.assert_close(kernel(x, layer), layer(x), atol=1e-4, rtol=0)


def test_a_resnet_trains_on_the_cpus_fast_path_as_on_the_plain_one(images, tmp_path, capsys):
    flags = "-a resnet18 --image-size 64 -b 32 --lr 0.003 --max-steps 2 --knn-freq 0".split()
    succeed("pretrain", images, *TINY, *flags, "--output-dir", "fast")
    assert "speed-ups  small-maps" in capsys.readouterr().out
    succeed("pretrain", images, *TINY, *flags, "--output-dir", "plain", "--no-fast-path")
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=1e-3)
    fast, plain = (load(tmp_path / run)["state_dict"] for run in ("fast", "plain"))
    torch.testing.assert_close(fast, plain, atol=2e-3, rtol=1e-3)


def test_muons_matrices_come_out_the_same_by_shape():
    assert checks.orthogonal_error(orthogonal.by_shape, torch.device("cpu"), torch.float32) < 1e-5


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
    source, decoder, device = read_samples(tmp_path).source, Decoder(), torch.device(device)
    batch_decoder = GpuJpeg(decoder, device)
    assert batch_decoder.why_not() is None
    store = PixelStore(source, decoder, device, 2, batch_decoder)
    assert batch_decoder.decode(source, list(range(6)), store._pool).keys() == {0, 3}
    loaded = store.load(np.arange(6))
    assert loaded.unreadable.keys() == {4, 5}
    for index, (offset, height, width) in enumerate(loaded.images.table[:4].tolist()):
        got = loaded.images.pixels[offset : offset + 3 * height * width].view(height, width, 3).cpu().numpy()
        assert np.abs(got.astype(int) - decoder.load(source, index)).mean() < 2
