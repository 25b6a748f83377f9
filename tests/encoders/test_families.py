"""Any encoder is fed and pooled as its library does it, or is refused; and it has patches."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
import transformers
from families import HUGGING_FACE, TIMM, VIT, save_hugging_face, save_timm
from helpers import ROOT, refusal, succeed
from PIL import Image
from sklearn.datasets import load_sample_image

from moco import api
from moco.checkpoints import exports, named
from moco.models.shortcuts import with_shortcuts

pytestmark = pytest.mark.slow

CHINA = Image.fromarray(load_sample_image("china.jpg"))
PHOTOS = [CHINA, CHINA.crop((101, 0, 412, 427)), CHINA.crop((0, 0, 603, 377))]
OURS = ["convnet", "resnet18", "regnet_x_400mf", "shufflenet_v2_x0_5", "vit_small"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's folder, its library's way to prepare a photo, and its library's features."""
    root, known = tmp_path_factory.mktemp("families"), {}

    def save(family):
        if family in TIMM:
            model, transform = save_timm(family, root / family)
            return root / family, transform, model
        model, processor = save_hugging_face(family, root / family)
        return (
            root / family,
            lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0],
            lambda images: HUGGING_FACE[family][-1](model(pixel_values=images)),
        )

    return lambda family: known.get(family) or known.setdefault(family, save(family))


def grey_levels(ours, theirs, spec):
    return float((255 * (ours - theirs).abs() * torch.tensor(spec.std).view(3, 1, 1)).mean())


@pytest.mark.parametrize("family", [*HUGGING_FACE, *TIMM])
@torch.no_grad()
def test_input_and_features_are_the_librarys(saved, family):
    folder, prepare, features = saved(family)
    backbone, preprocess = api.load(folder)
    for photo in PHOTOS:
        photo.save("photo.jpg")
        assert grey_levels(preprocess("photo.jpg"), prepare(Image.open("photo.jpg")), preprocess.spec) < 1
    images = torch.stack([*map(prepare, PHOTOS)])
    want = features(images)
    assert (want[0] - want[1]).abs().max() > 1e-3 * want.abs().max(), "or any input would do"
    torch.testing.assert_close(backbone(images), want, atol=1e-4 * float(want.abs().max()), rtol=0)


@pytest.mark.parametrize("family", ["deit", "mobilevit", "efficientnet", "convnext_atto"])
@torch.no_grad()
def test_embed_and_the_exported_script_feed_it_so_too_and_see_all_of_a_long_image(saved, family):
    folder, prepare, features = saved(family)
    Path("data").mkdir()
    long = np.array(CHINA.crop((0, 0, 640, 200)))
    for name, photo in {"a": PHOTOS[1], "b": Image.fromarray(long)}.items():
        photo.save(f"data/{name}.png")
    long[:, :30] = 0
    Image.fromarray(long).save("data/c.png")
    succeed("embed", folder, "data", "--precision", "fp32")
    got, want = torch.from_numpy(np.load("features.npz")["features"]), features(prepare(PHOTOS[1])[None])[0]
    assert (got[0] - want).norm() < 0.03 * (got[1] - want).norm()
    assert not torch.equal(got[1], got[2])

    succeed("export", folder, "-o", "net.safetensors")
    exec(Path("load_net.py").read_text(), script := {"__file__": "load_net.py", "__name__": "load_net"})
    theirs = script["load"]()(torch.from_numpy(np.stack([script["prepare"](f"data/{name}.png") for name in "ab"])))
    assert (theirs - got[:2]).norm() < 0.05 * (got[1] - got[0]).norm()


def test_torchvisions_preset_is_followed(monkeypatch):
    state = torchvision.models.resnet50().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    _, preprocess = api.load("torchvision/resnet50")
    preset = torchvision.models.ResNet50_Weights.DEFAULT.transforms()
    assert grey_levels(preprocess(CHINA), preset(CHINA), preprocess.spec) < 0.5
    assert preprocess.spec.centre_crop == 224 / 232


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"size": {"height": 48, "width": 48}, "do_center_crop": True, "crop_size": 64}, "grey levels off"),
        ({"do_resize": False}, "no square"),
    ],
)
def test_an_input_that_we_cant_repeat_is_refused_until_the_user_states_one(images, capsys, settings, words):
    save_hugging_face("vit", "model")
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained("model")
    path = Path("model/preprocessor_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert words in refusal(capsys, "embed", "model", images)
    succeed("embed", "model", images, "--fit", "squash", "--image-size", 64)


def test_a_model_that_draws_random_numbers_is_refused(saved, monkeypatch):
    forward = transformers.IJepaModel.forward
    noisy = lambda self, pixel_values, **more: forward(self, pixel_values + torch.randn_like(pixel_values))  # noqa: E731
    monkeypatch.setattr(transformers.IJepaModel, "forward", noisy)
    with pytest.raises(api.UsageError, match="same features twice"):
        api.load(saved("ijepa")[0])


def test_a_model_of_text_a_pointer_and_a_gated_model_get_one_line(saved, images, capsys, monkeypatch):
    transformers.BertModel(transformers.BertConfig(**VIT, vocab_size=9)).save_pretrained("text")
    shutil.copy(saved("vit")[0] / "preprocessor_config.json", "text")
    assert "an image alone" in refusal(capsys, "embed", "text", images)
    Path("text/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "git lfs pull" in refusal(capsys, "embed", "text", images)

    def gated(*_, **__):
        raise OSError("401 Client Error.\nCannot access it.")

    monkeypatch.setattr(named.libraries, "from_hub", gated)
    assert "hf auth login" in refusal(capsys, "embed", "someone/model", images)


def test_an_old_safetensors_is_named(saved, images, capsys, monkeypatch):
    monkeypatch.setattr("safetensors.__version__", "0.5.3")
    assert "0.6 or later" in refusal(capsys, "embed", saved("resnet18")[0] / "model.safetensors", images)


def with_patches(saved, family):
    if family in OURS:
        return "random", {"arch": family, "image_size": 64}
    return saved(family)[0], {}


@pytest.mark.parametrize("family", [*OURS, *HUGGING_FACE, *TIMM])
@torch.no_grad()
def test_a_square_in_a_corner_changes_that_corners_patches_most(saved, family):
    weights, settings = with_patches(saved, family)
    backbone, preprocess = api.load(weights, patches=True, **settings)
    images = 0.1 * torch.randn(1, 3, 250, 410, generator=torch.Generator().manual_seed(0)).repeat(2, 1, 1, 1)
    images[1, :, -60:, :60] = 2
    patches = backbone(images).patches
    change = (patches[1] - patches[0]).norm(dim=-1)
    row, column = np.unravel_index(int(change.argmax()), change.shape)
    assert row + 0.5 > 0.6 * change.shape[0] and column + 0.5 < 0.3 * change.shape[1]
    assert change.shape[1] > change.shape[0] or "cait" in family  # which takes one size only

    image = preprocess(CHINA)[None]
    torch.testing.assert_close(backbone(image).pooled, api.load(weights, **settings)[0](image), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_patches_are_a_vits_tokens_or_the_last_two_stages(saved):
    images = torch.randn(2, 3, 64, 96)
    model = transformers.AutoModel.from_pretrained(folder := saved("dinov2_with_registers")[0])
    want = model(images).last_hidden_state[:, 5:].unflatten(1, (8, 12))
    torch.testing.assert_close(api.load(folder, patches=True)[0](images).patches, want)

    folder, _, model = saved("resnet18")
    third, fourth = model.forward_intermediates(images, indices=2, intermediates_only=True)
    want = torch.cat([third, torch.nn.functional.interpolate(fourth, (4, 6), mode="bilinear")], 1)
    torch.testing.assert_close(api.load(folder, patches=True)[0](images).patches, want.permute(0, 2, 3, 1))


@pytest.mark.parametrize("family", ["convnet", "vit_small", "dinov2", "convnext", "vit_small_patch14_reg4_dinov2"])
@torch.no_grad()
def test_patches_from_embed_and_from_onnx_are_ours(saved, images, family):
    weights, settings = with_patches(saved, family)
    flags = ["-a", family, "--image-size", 64] if settings else []
    backbone, preprocess = api.load(weights, patches=True, image_width=112, **settings)
    data = images / "val/trouser"
    succeed("embed", weights, data, *flags, "--patches", "--image-width", 112, "--precision", "fp32", "-b", 2)
    want = backbone(torch.stack([*map(preprocess, sorted(data.iterdir()))]))
    assert want.patches.shape[2] > want.patches.shape[1]
    np.testing.assert_allclose(np.load("features.npz")["patches"], want.patches, atol=1e-4)

    succeed("export", weights, *flags, "--patches", "-o", "net.onnx")
    session = onnxruntime.InferenceSession("net.onnx")
    for shape in [(1, 3, 64, 64), (3, 3, 75, 150), (2, 3, 170, 90)]:
        want = backbone(batch := torch.randn(shape))
        for got, ours in zip(session.run(None, {"images": batch.numpy()}), want, strict=True):
            np.testing.assert_allclose(got, ours, atol=2e-4 * float(ours.abs().max()))
    content = Path("net.onnx").read_bytes()
    assert not any(str(path).encode() in content for path in (ROOT, Path(torch.__file__).parent, Path.cwd().parent))


def test_a_large_onnx_model_keeps_its_weights_beside_it(monkeypatch):
    monkeypatch.setattr(exports, "_LARGEST_ONNX", 1000)
    succeed("export", "random", "-a", "convnet", "--image-size", 16, "-o", "out/net.onnx")
    assert Path("out/net.onnx.data").stat().st_size > 10 * Path("out/net.onnx").stat().st_size
    batch = torch.randn(1, 3, 16, 16)
    (got,) = onnxruntime.InferenceSession("out/net.onnx").run(None, {"images": batch.numpy()})
    np.testing.assert_allclose(got, api.load("random", arch="convnet")[0](batch).detach(), atol=1e-5)


@pytest.mark.parametrize("command", ["embed -o a.csv", "export -o a.pth", "embed --image-width 9 --fit pad"])
def test_patches_are_refused_where_they_have_no_place(images, capsys, command):
    name, *flags = command.split()
    assert "patches" in refusal(capsys, name, "random", *[images] * (name == "embed"), "--patches", *flags)


@torch.no_grad()
def test_a_classifier_that_pools_by_the_mean_gives_that(saved):
    model = transformers.Data2VecVisionForImageClassification(transformers.Data2VecVisionConfig(**VIT)).eval()
    model.save_pretrained("model")
    shutil.copy(saved("vit")[0] / "preprocessor_config.json", "model")
    want = model.base_model(batch := torch.randn(2, 3, 64, 64)).pooler_output
    torch.testing.assert_close(api.load("model")[0](batch), want)
    succeed("export", "model", "-o", "net.safetensors")
    exec(json.loads(Path("net.json").read_text())["load"], names := {"FILE": "net.safetensors"})
    torch.testing.assert_close(names["model"](batch), want)


@pytest.mark.parametrize(
    ("family", "config"),
    [("yolos", VIT | {"image_size": [64, 64]}), ("hiera", {"embed_dim": 8, "depths": [1] * 4, "image_size": [64, 64]})],
)
def test_tokens_in_another_order_are_refused_as_patches(saved, family, config):
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **config)).save_pretrained("model")
    shutil.copy(saved("vit")[0] / "preprocessor_config.json", "model")
    api.load("model")
    with pytest.raises(api.UsageError, match="can't be laid out as patches"):
        api.load("model", patches=True)


@pytest.mark.parametrize("family", [*HUGGING_FACE, *TIMM, *OURS])
@torch.no_grad()
def test_shortcuts_keep_the_plain_features(saved, family):
    backbone, preprocess = (
        api.load("random", arch=family, image_size=64) if family in OURS else api.load(saved(family)[0])
    )
    generator = torch.Generator().manual_seed(0)
    for layer in backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and family in OURS:
            layer.running_mean.normal_(0, 0.1, generator=generator), layer.bias.normal_(0, 0.1, generator=generator)
    images = torch.stack([*map(preprocess, PHOTOS)])
    want = backbone(images)
    twin, taken = with_shortcuts(backbone, images)
    assert torch.cosine_similarity(twin(images).double(), want.double(), eps=1e-30).min() > 0.99999
    assert torch.equal(backbone(images), want)
    expected = {"dinov2": 2, "vit_small": 1, "resnet18": 1, "regnetx_002": 1, "ijepa": 1}
    assert len(taken) == expected.get(family, len(taken)), taken
