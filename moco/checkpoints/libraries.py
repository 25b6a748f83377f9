"""Weights through their own library, which says how they are fed. What we make of that is checked against it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from common.errors import UsageError
from common.extras import require
from common.options import did_you_mean
from moco.checkpoints import exports
from moco.checkpoints.names_on_disk import as_on_disk
from moco.checkpoints.weights import Weights
from moco.config.spec import CUSTOM, VIT_WIDTHS, EncoderSpec
from moco.images.preparation import Irreproducible, Prepare, settings_of
from moco.models import transformers
from moco.models.backbones import NAMES, TIMM, Undrawn, build
from moco.models.bands import first_convolution
from moco.models.heads import without_head
from moco.models.transformers import HUGGING_FACE, ImageFeatures
from moco.samples.seen import NOTHING, Seen

TORCHVISION = "torchvision/"
_TENSORS = "model.safetensors"


def from_folder(folder: Path, *, is_fed: bool) -> Weights:
    """Both libraries write a config.json. `is_fed` says that the user has said how to prepare images."""
    for path in filter(Path.is_file, folder.iterdir()):
        if path.stat().st_size < 200 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer; run git lfs pull")
    if "architecture" in json.loads((folder / "config.json").read_bytes()):
        return _from_timm(str(folder), f"local-dir:{folder}", is_fed=is_fed)
    return _from_hugging_face(str(folder), is_fed=is_fed)


def from_hub(name: str, *, is_fed: bool) -> Weights:
    if name.startswith(TIMM):
        return _from_timm(name, name.removeprefix(TIMM), is_fed=is_fed)
    if "architecture" in transformers.library().PretrainedConfig.get_config_dict(_at_hand(name))[0]:
        return _from_timm(name, f"hf-hub:{name}", is_fed=is_fed)
    return _from_hugging_face(name, is_fed=is_fed)


def from_torchvision(location: str) -> Weights:
    arch, _, version = location.removeprefix(TORCHVISION).partition(".")
    if arch not in set(NAMES) & set(torchvision.models.list_models()):
        raise UsageError(f"{location}: {arch} is not one of the torchvision networks here{did_you_mean(arch, NAMES)}")
    versions = torchvision.models.get_model_weights(arch).__members__
    if (version or "DEFAULT").upper() not in versions:
        raise UsageError(f"{location}: {arch} has the weights {', '.join(versions)}")
    chosen = versions[(version or "DEFAULT").upper()]
    tensors = dict(chosen.get_state_dict(check_hash=True))
    spec = EncoderSpec.of({"arch": arch, **settings_of(chosen.transforms())})
    return Weights(Path(location), spec, tensors, digest_of(tensors.values()))


def from_module(module: nn.Module) -> Weights:
    """A caller's own. One of timm's says how it is fed, and any other is fed as on ImageNet."""
    if hasattr(module, "main_input_name"):
        module = ImageFeatures(module)
    digest = digest_of(module.state_dict().values(), re.sub(r"0x\w+", "", repr(module)))
    weights = Weights(Path(CUSTOM), EncoderSpec(CUSTOM), {}, digest, module=module)
    return _fed(weights, _timm_transform(module), is_fed=False) if hasattr(module, "pretrained_cfg") else weights


def _from_hugging_face(source: str, *, is_fed: bool) -> Weights:
    library = transformers.library()
    place = _at_hand(source)
    config = transformers.config_of(place)
    if json.loads(config).get("use_mean_pooling"):  # then the class token is untrained, and the pooler may be optional
        config = json.dumps(json.loads(config) | {transformers.WITH_POOLER: True}, sort_keys=True)
    settings = {"config": transformers.configured(config), **transformers.arguments_of(config)}
    model, report = library.AutoModel.from_pretrained(
        place, trust_remote_code=False, output_loading_info=True, **settings
    )
    if missing := [name for name in report["missing_keys"] if "pooler" not in name and "num_batches" not in name]:
        raise UsageError(f"{source} lacks {len(missing)} of its model's weights, such as {missing[0]}")
    body = ImageFeatures(model.float()).eval()
    model._weight_conversions = None  # so that the names are its class's on disk, and not those of this file
    tensors = as_on_disk(body)
    weights = Weights(
        Path(source),
        EncoderSpec(HUGGING_FACE + source, config, revision=_revision(source, "config.json"), channels=_bands(body)),
        tensors,
        digest_of(tensors[name] for name in sorted(tensors)),
        former_digest=digest_of(body.state_dict().values()),
    )
    if (ours := Path(source, exports.NOTES_IN_A_FOLDER)).is_file():
        notes = json.loads(ours.read_bytes())
        seen = Seen.of_notes(notes["seen"]) if "seen" in notes else NOTHING
        digest = digest_of([], weights.digest + notes["metric"]) if "metric" in notes else weights.digest
        metric = exports.metric_of(Path(source), notes)
        return replace(weights, spec=EncoderSpec.of(notes["settings"]), seen=seen, metric=metric, digest=digest)

    def prepare(image: Any) -> Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    processor = library.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
    return _checked(_fed(weights, prepare, is_fed=is_fed), body, body)


def _from_timm(location: str, name: str, *, is_fed: bool) -> Weights:
    """As one of our networks where that is the same network, and else through timm's own class."""
    timm = require("timm", "timm")
    published = None if ":" in name else timm.get_pretrained_cfg(name)
    file = _downloaded(published and published.hf_hub_id, _TENSORS)
    with Undrawn():
        model = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=file and {"file": file})
    model.eval()
    family, arguments = model.pretrained_cfg["architecture"], _timm_arguments(name)
    repository = None if name.startswith("local-dir:") else model.pretrained_cfg.get("hf_hub_id")
    spec = EncoderSpec(TIMM + family, channels=_bands(model), revision=_revision(repository, _TENSORS))
    if not arguments and family in NAMES and family.startswith(("resnet", "resnext", "wide_resnet")):
        spec = replace(spec, arch=family)
    elif not arguments and family.removesuffix("_patch16_224") in VIT_WIDTHS:
        spec = replace(spec, arch=family.removesuffix("_patch16_224"), vit_heads=model.blocks[0].attn.num_heads)
    else:
        if model.pretrained_cfg.get("fixed_input_size"):  # it may differ between the weights of one family
            arguments = {"img_size": model.pretrained_cfg["input_size"][-1]} | arguments
        spec = replace(spec, arch_config=json.dumps(arguments, sort_keys=True))
    tensors = dict(model.state_dict())
    weights = _fed(
        Weights(Path(location), spec, tensors, digest_of(tensors.values())), _timm_transform(model), is_fed=is_fed
    )
    if weights.refusal:
        return weights
    with torch.random.fork_rng(devices=[]), Undrawn():
        ours = build(weights.spec, 1)
    weights.load_into(ours, weights.spec)
    return _checked(weights, without_head(ours).eval(), model)


def _timm_arguments(name: str) -> dict[str, Any]:
    """Those that a config.json adds to the architecture's own."""
    kind, _, place = name.partition(":")
    if not place:
        return {}
    folder = Path(place)
    if kind == "hf-hub":
        folder = Path(require("huggingface_hub", "timm").hf_hub_download(place, "config.json")).parent
    return dict(json.loads((folder / "config.json").read_bytes()).get("model_args") or {})


def _downloaded(repository: str | None, file: str) -> str | None:
    """Its path in the Hub's cache."""
    if not repository or Path(repository).is_absolute():
        return None
    path = require("huggingface_hub", "adapt").try_to_load_from_cache(repository.rstrip("/"), file)
    return path if isinstance(path, str) else None


def _at_hand(source: str) -> str:
    """The folder of a model that is here already, so that the Hub is not asked about it."""
    paths = [_downloaded(source, file) for file in ("config.json", "preprocessor_config.json", _TENSORS)]
    return str(Path(paths[0] or "").parent) if all(paths) else source


def _revision(repository: str | None, file: str) -> str | None:
    """The Hub's cache names each snapshot's folder so."""
    path = _downloaded(repository, file)
    return path and Path(path).parent.name


def _timm_transform(model: nn.Module) -> Prepare:
    data = require("timm.data", "timm")
    return data.create_transform(**data.resolve_model_data_config(model))


def _bands(model: nn.Module) -> int | None:
    first = first_convolution(model)
    return None if first is None or first.in_channels == 3 else first.in_channels


def _fed(weights: Weights, prepare: Prepare, *, is_fed: bool) -> Weights:
    try:
        if weights.spec.channels:
            raise Irreproducible(f"of {weights.spec.channels} bands, whose scale it does not state")
        return replace(weights, spec=replace(weights.spec, **settings_of(prepare)))
    except Irreproducible as how:
        refusal = f"{weights.path} prepares images {how}; say how to feed it with --fit, --image-size, --mean and --std"
        return replace(weights, refusal="" if is_fed else refusal)


def _checked(weights: Weights, ours: Callable[[Tensor], Tensor], theirs: Callable[[Tensor], Tensor]) -> Weights:
    """Each runs once, so a network that draws random numbers fails too."""
    if weights.refusal:
        return weights
    image = torch.randn(1, *weights.spec.image_shape, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            first, second = ours(image).flatten(1), theirs(image).flatten(1)
    except Exception as error:  # a model that needs other inputs may raise anything
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UsageError(f"{weights.path} does not turn an image alone into features: {reason}") from None
    if first.shape != second.shape or (first - second).abs().max() > 1e-4 * second.abs().max():
        raise UsageError(f"{weights.path} does not give the same features twice for one image, so it can't be used")
    return weights


def digest_of(tensors: Iterable[Tensor], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
