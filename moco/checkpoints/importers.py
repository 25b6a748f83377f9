"""From a file that has been read, ours or another program's, to its weights, or to a checkpoint to go on from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from common.dist import rank_zero_warn
from common.errors import UsageError
from common.log import log_row
from common.options import flag
from moco.checkpoints import dino, exports, foreign, statements
from moco.checkpoints.files import File
from moco.checkpoints.foreign import Found
from moco.checkpoints.format import LINCLS, PRETRAIN, WEIGHTS, Checkpoint, Tensors, Trained
from moco.checkpoints.weights import Head, Weights
from moco.config.spec import EncoderSpec
from moco.models.heads import HEAD_NAMES
from moco.samples.seen import NOTHING, Seen

_PRETRAINED_ENCODERS = ("encoder_q", "base_encoder")  # of the two references


def checkpoint_in(file: File) -> Checkpoint:
    """Another program's knows only its epoch, and a probe's its best accuracy."""
    if isinstance(file.content, Checkpoint):
        return file.content
    model, values = _model(file), foreign.flattened(file.content)
    found = foreign.backbones(_tensors_in(values))
    settings = _evident_settings(foreign.choose(found, "", file.path) if found else None, model, values)
    kind = _kind(model, values)
    top = file.content if kind != WEIGHTS else {}
    return Checkpoint(
        kind=kind,
        settings=settings,
        origins={},
        spec=EncoderSpec.of(settings),
        lineage=None,
        epoch=int(top.get("epoch", 0)),
        state={"results": {"best_top1": float(top["best_acc1"])} if kind == LINCLS else {}},
        trained=Trained(model, top.get("optimizer"), top.get("scaler")),
        path=file.path,
        digest=file.digest,
    )


def weights_in(file: File, given: Mapping[str, Any]) -> Weights:
    """`given` are the settings that the user gave for them."""
    key = given.get("weights_key", "")
    if isinstance(file.content, Checkpoint):
        return weights_of(file.content, key)
    model, values = _model(file), foreign.flattened(file.content)
    unplaced = _tensors_in(values)
    found, refusal = None, ""
    if key or not file.notes:
        found = _choose(dino.backbones(unplaced) or foreign.backbones(unplaced), key, file.path)
    if file.notes:
        settings = file.notes["settings"]
    else:
        settings = _evident_settings(found, model, values)
        stated, refusal = statements.read(settings, values, given)
        settings |= stated
        if found:
            _warn_of_guesses(file, found, values, given)
    return Weights(
        path=file.path,
        spec=EncoderSpec.of(settings),
        tensors=found.tensors if found else _encoder(file.path, model, key, unplaced),
        digest=file.digest,
        seen=Seen.of_notes(file.notes["seen"]) if "seen" in file.notes else NOTHING,
        head=Head(*head_in(model)) if _kind(model, values) == LINCLS else None,
        metric=exports.metric_of(file.path, file.notes) if given.get("metric", True) else None,
        trained_with=settings,
        is_exact=bool(file.notes),
        unplaced=unplaced,
        key=key,
        has_v3_keys=has_v3_keys(model),
        refusal=refusal and f"{file.path} {refusal}",
    )


def weights_of(checkpoint: Checkpoint, key: str = "") -> Weights:
    trained, lineage = checkpoint.trained, checkpoint.lineage
    found = _choose(foreign.backbones(trained.model), key, checkpoint.path) if key else None
    head = None
    if checkpoint.kind == LINCLS:
        classes = lineage.data.classes if lineage else None
        layer = trained.metric.followed_by(*head_in(trained.model)) if trained.metric else head_in(trained.model)
        head = Head(
            *layer,
            classes=classes,
            has_tags=trained.has_tags,
            temperature=trained.temperature,
            seen=trained.seen,
            is_deep_only=trained.is_deep_only,
            familiar=trained.familiar,
            legend=trained.legend,
        )
    return Weights(
        path=checkpoint.path,
        spec=checkpoint.spec,
        tensors=found.tensors if found else _encoder(checkpoint.path, trained.model, key or trained.encoder, {}),
        digest=checkpoint.digest,
        seen=lineage.backbone_seen if lineage else NOTHING,
        head=head,
        metric=trained.metric,
        trained_with=checkpoint.settings,
        trained_on=lineage.data if lineage else None,
        is_exact=lineage is not None,
        has_v3_keys=has_v3_keys(trained.model),
    )


def has_v3_keys(model: Tensors) -> bool:
    """As moco-v3's files have."""
    return bool(foreign.under(model, "base_encoder"))


def head_in(model: Tensors) -> tuple[Tensor, Tensor]:
    """A probe's weight and bias."""
    name = next(name for name in HEAD_NAMES if f"{name}.bias" in model)
    return model[f"{name}.weight"], model[f"{name}.bias"]


def _tensors_in(values: Mapping[str, Any]) -> Tensors:
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _model(file: File) -> Tensors:
    content = file.content
    state = content.get("state_dict", content.get("model", content)) if isinstance(content, Mapping) else content
    model = _tensors_in(foreign.flattened(state))
    if not model and not _tensors_in(foreign.flattened(content)):
        raise UsageError(f"{file.path} is a PyTorch file, but holds no model weights")
    return model


def _kind(model: Tensors, values: Mapping[str, Any]) -> str:
    if any(name.partition(".")[0] in _PRETRAINED_ENCODERS for name in model):
        return PRETRAIN
    return LINCLS if "best_acc1" in values and any(f"{name}.bias" in model for name in HEAD_NAMES) else WEIGHTS


def _choose(found: Sequence[Found], key: str, path: Path) -> Found | None:
    if not found:
        return None
    chosen = foreign.choose(found, key, path)
    if others := [other.key for other in found if other is not chosen]:
        log_row("backbone", f"{chosen.key} of {path.name}; --weights-key would take another: {', '.join(others)}")
    return chosen


def _encoder(path: Path, model: Tensors, key: str, unplaced: Tensors) -> Tensors:
    """By name alone: the query encoder, or the one network that the file holds."""
    if key:
        if tensors := foreign.under(model, key) or foreign.under(unplaced, key):
            return tensors
        raise UsageError(f"--weights-key {key}: {path} has no tensors there")
    parts = (foreign.under(model, part) for part in (*_PRETRAINED_ENCODERS, "backbone"))
    return next(filter(None, parts), dict(model))


def _evident_settings(found: Found | None, model: Tensors, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that another program's file gives away."""
    settings: dict[str, Any] = {}
    if found:
        guessed = {name: guess.value for name, guess in foreign.guesses(found, values).items()}
        settings = found.settings | {
            name: value for name, value in guessed.items() if (name, value) != ("stem_padding", 1)
        }
    elif arch := statements.arch(values):
        settings["arch"] = arch
    if "queue" in model and _kind(model, values) == PRETRAIN:
        settings |= dict(zip(("moco_dim", "moco_k"), model["queue"].shape, strict=False))
        settings["mlp"] = "encoder_q.fc.0.weight" in model
    if has_v3_keys(model):
        settings["method"] = "v3"
        if "predictor.0.weight" in model:
            settings["moco_mlp_dim"], settings["moco_dim"] = model["predictor.0.weight"].shape
    return settings


def _warn_of_guesses(file: File, found: Found, values: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, guess in foreign.guesses(found, values).items():
        if guess.reason and name not in given:
            rank_zero_warn(f"{file.path}: {guess.reason}; {flag(name)} settles it")
