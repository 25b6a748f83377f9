"""Other libraries' encoders train, are stored so that they stand alone, and go out again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from families import HUGGING_FACE, TIMM, save_hugging_face, save_timm
from helpers import assert_same_run, finish, load, refusal, start, succeed, summary
from PIL import Image
from timm.models import eva, vision_transformer
from torch import nn

from moco import api

pytestmark = pytest.mark.slow

CPU = "--precision fp32 --device cpu".split()
SHORT = ["-b", 8, "--steps", 3, "--head-warmup", 0, "--knn-freq", 0, "-p", 1, *CPU]


def save(family, folder="model", **changes):
    return save_timm(family, folder) if family in TIMM else save_hugging_face(family, folder, **changes)


def features(weights, images, **settings):
    with torch.no_grad():
        return api.load(weights, **settings)[0](images)


@pytest.mark.parametrize("family", [*HUGGING_FACE, *TIMM])
def test_each_trains_at_a_size_that_it_takes_and_opens_without_its_folder(images, family):
    save(family)
    succeed("pretrain", images / "train/trouser", "--init-from", "model", *SHORT, "--steps", 1, "--output-dir", "run")
    size = load(Path("run"))["spec"]["image_size"]
    assert size == {"cait_xxs24_224": 224, "vit_small_patch14_reg4_dinov2": 70}.get(family, 64)
    before = api.load("model")[0].state_dict()
    shutil.rmtree("model")
    after = api.load("run")[0].state_dict()
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 1e-3  # a step of AdamW


@pytest.mark.parametrize("family", ["vit", "dinov2_with_registers", "swin"])
def test_a_probe_has_the_names_on_disk_and_needs_no_folder(images, family):
    save(family)
    on_disk = safetensors.torch.load_file("model/model.safetensors")
    succeed("lincls", images, "--pretrained", "model", "--cache-features", *CPU, "--output-dir", "probe")
    before = api.predict("probe", images)
    shutil.rmtree("model")
    assert api.predict("probe", images) == before
    stored = {
        name.removeprefix("module.body.model."): value for name, value in load(Path("probe"))["state_dict"].items()
    }
    content = load(Path("probe"))
    content["state_dict"]["module.body.model.encoder.relative_position_index"] = torch.arange(4)  # as version 4 has
    torch.save(content, "other.pth")
    assert api.predict("other.pth", images) == before
    for name in stored.keys() - {"module.fc.weight", "module.fc.bias"}:
        assert torch.equal(stored[name], on_disk[name])


@pytest.mark.parametrize("family", ["vit", "dinov2_with_registers"])
def test_a_run_goes_on_exactly_though_its_library_has_reordered_the_weights(images, family):
    save(family)
    command = ["pretrain", images / "train/trouser", "--init-from", "model", *SHORT, "--anchor", 100]
    succeed(*command, "--output-dir", "unbroken")
    succeed(*command, "--max-steps", 2, "--output-dir", "run")
    if family == "vit":  # as version 4 has them: the norms last in each block
        content = load(Path("run"))
        names = list(content["state_dict"])
        first = next(n for n, name in enumerate(names) if "layer.0.layernorm_before" in name)
        order = [*range(first), *range(first + 4, first + 8), *range(first, first + 4), *range(first + 8, len(names))]
        content["state_dict"] = {names[n]: content["state_dict"][names[n]] for n in order}
        state, extra = content["optimizer"]["state"], content["extra"]
        content["optimizer"]["state"] = state | {new: state[old] for new, old in enumerate(order[: first + 8])}
        content["extra"] = extra | {
            f"anchor.{new}": extra[f"anchor.{old}"] for new, old in enumerate(order[: first + 8])
        }
        torch.save(content, "run/last.pth.tar")
    shutil.rmtree("model")
    succeed("pretrain", "--resume", "run", *CPU)
    assert_same_run(Path("run"), Path("unbroken"))


def test_dinov2_trains_on_two_processes_as_on_one(images):
    save("dinov2")
    command = ["pretrain", images / "train/trouser", "--init-from", "model", *SHORT]
    succeed(*command, "--output-dir", "one")
    finish(start("-m", "moco", *command, "--nprocs", 2, "--output-dir", "two"))
    assert summary(Path("two"))["loss"] == pytest.approx(summary(Path("one"))["loss"], rel=1e-3)


def as_released(folder):
    """Format 1 named the model's folder, and no more."""
    content = load(Path(folder))
    content["spec"]["arch_config"] = content["settings"]["arch_config"] = None
    content["data"]["clues"] = {"fingerprint": ""}
    torch.save(content, "released.pth")
    return "released.pth"


def test_a_released_probe_says_how_to_point_at_a_model_that_has_moved(images, capsys):
    save("dinov2")
    succeed("lincls", images, "--pretrained", "model", "--cache-features", *CPU, "--output-dir", "probe")
    probe = as_released("probe")
    shutil.move("model", "moved")
    assert "-a hf/FOLDER" in refusal(capsys, "predict", probe, images)
    assert api.predict(probe, images, arch="hf/moved") == api.predict("probe", images)


@pytest.mark.parametrize("family", ["vit_mae", "segformer", "ijepa"])
def test_a_released_probe_of_misread_features_opens_but_asks_to_be_fitted_again(images, capsys, family):
    save(family)
    succeed("lincls", images, "--pretrained", "model", "--cache-features", *CPU, "--output-dir", "probe")
    probe = as_released("probe")
    assert "fit it again" in refusal(capsys, "predict", probe, images)
    succeed("lincls", "--pretrained", probe, "--cache-features", *CPU, "--output-dir", "again")
    assert api.predict("again", images) == api.predict("probe", images)


def makers_state(name, **arguments):
    """Under the names that DINOv2's and DINOv3's own code gives them."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, **arguments).eval()
    state = {name: tensor + 0.02 * torch.randn_like(tensor) for name, tensor in model.state_dict().items()}
    state["mask_token"] = torch.zeros(1, 384)
    if "dinov3" in name:
        state["storage_tokens"] = state.pop("reg_token")
        for block in (f"blocks.{number}" for number in range(12)):
            query, value = state.pop(f"{block}.attn.q_bias"), state.pop(f"{block}.attn.v_bias")
            state[f"{block}.attn.qkv.bias"] = torch.cat([query, 0 * query, value])
            state |= {f"{block}.ls{n}.gamma": state.pop(f"{block}.gamma_{n}") for n in (1, 2)}
    elif "reg4" in name:
        state["register_tokens"] = state.pop("reg_token")
        state["pos_embed"] = torch.cat([torch.randn(1, 1, 384), state["pos_embed"]], 1)
    model.load_state_dict((eva if "dinov3" in name else vision_transformer).checkpoint_filter_fn(dict(state), model))
    return state, model


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_small_patch14_dinov2", {"img_size": 70}),
        ("vit_small_patch14_reg4_dinov2", {"img_size": 64, "patch_size": 16}),
        ("vit_small_patch16_dinov3_qkvb", {"img_size": 64}),
    ],
)
def test_the_makers_own_files_load_with_no_flag(name, arguments):
    state, model = makers_state(name, **arguments)
    in_chunks = {key.replace("blocks.", "blocks.0."): tensor for key, tensor in state.items()}
    trainers = {f"teacher.backbone.{key}": tensor for key, tensor in in_chunks.items()}
    trainers |= {f"student.backbone.{key}": tensor + 1 for key, tensor in in_chunks.items()}
    batch = torch.randn(1, 3, arguments["img_size"], arguments["img_size"])
    for content in (state, {"model": trainers, "iteration": 9}):
        torch.save(content, "weights.pth")
        torch.testing.assert_close(features("weights.pth", batch), model(batch).detach())
    assert api.load("weights.pth")[1](Image.new("RGB", (30, 40))).shape[1] == (256 if "dinov3" in name else 224)


@pytest.mark.parametrize("family", ["dinov2", "dinov2_with_registers", "vit_small_patch14_reg4_dinov2"])
@pytest.mark.parametrize("patches", [2, 4])
@torch.no_grad()
def test_a_dinov2_goes_out_to_transformers_to_timm_and_to_its_script(family, patches):
    """With 2 patches a side, its positions are smoothed."""
    save(family)
    size = patches * (14 if family in TIMM else 8)
    batch = torch.randn(2, 3, size, size)
    want = features("model", batch, image_size=size)
    for kind, name in {"huggingface": "folder", "timm": "net.pth", "safetensors": "bare.safetensors"}.items():
        succeed("export", "model", "--image-size", size, "--format", kind, "-o", name)
    shutil.rmtree("model")
    for name in ("folder", "net.pth", "bare.safetensors"):
        exec(json.loads(Path(name).with_suffix(".json").read_text())["load"], names := {"FILE": name})
        torch.testing.assert_close(names["model"](batch), want, atol=1e-4, rtol=0)
        torch.testing.assert_close(features(name, batch), want, atol=1e-4, rtol=0)

    model = transformers.AutoModel.from_pretrained("folder")
    torch.testing.assert_close(model(batch).pooler_output, want, atol=1e-4, rtol=0)
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (5, 5, 3), np.uint8)).resize((size * 2,) * 2)
    theirs = transformers.AutoImageProcessor.from_pretrained("folder")(photo, return_tensors="pt")["pixel_values"]
    assert (api.load("folder")[1](photo) - theirs).abs().mean() < 0.02
    model = timm.create_model(**json.loads(Path("net.json").read_text())["timm"], checkpoint_path="net.pth").eval()
    torch.testing.assert_close(model(batch), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["vit_mae", "clip", "segformer"])
@torch.no_grad()
def test_the_load_key_of_other_families_gives_our_features(family):
    save(family)
    want = features("model", batch := torch.randn(2, 3, 64, 64))
    succeed("export", "model", "-o", "net.safetensors")
    exec(json.loads(Path("net.json").read_text())["load"], names := {"FILE": "net.safetensors"})
    torch.testing.assert_close(names["model"](batch), want, atol=1e-4, rtol=0)


def test_a_folder_of_timms_or_a_module_may_teach(images):
    model, _ = save("test_efficientnet")
    settings = {"config": "auto", "arch": "convnet", "steps": 2, "knn_freq": 0, "precision": "fp32", "device": "cpu"}
    by_folder, by_module = (api.pretrain(images, teacher=teacher, **settings) for teacher in ("model", model))
    assert by_module["folder"] != by_folder["folder"]
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1))
    assert api.pretrain(images, teacher=plain, **settings)["loss"] != by_module["loss"]
    assert api.pretrain(images, teacher=model, teacher_size=160, **settings)["loss"] == pytest.approx(
        api.pretrain(images, teacher="model", teacher_size=160, **settings)["loss"]
    )
    with pytest.raises(api.UsageError, match="teacher of your own"):
        api.pretrain(resume=by_module["folder"])


def test_a_probe_records_the_revision_that_its_model_came_from(images, monkeypatch):
    save("dinov2", f"hub/models--example--dino/snapshots/{40 * '1'}")
    Path("hub/models--example--dino/refs").mkdir()
    Path("hub/models--example--dino/refs/main").write_text(40 * "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    succeed("lincls", images, "--pretrained", "example/dino", "--cache-features", *CPU, "--output-dir", "probe")
    assert load(Path("probe"))["spec"]["revision"] == 40 * "1"
