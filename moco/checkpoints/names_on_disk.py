"""A Hugging Face model's tensors under the names of its library's files, which no version of it changes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from common.extras import require
from moco.models.transformers import ImageFeatures, library


def as_on_disk(module: nn.Module) -> dict[str, Tensor]:
    """Its state dict, with every such model in it renamed."""
    state = module.state_dict()
    for prefix, model in _models_in(module):
        own = model.state_dict()
        state = _replaced(state, prefix, _reverted(model, own))
    return state


def as_in_memory(module: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Back from `as_on_disk`. Whatever does not fit stays as it is."""
    state = dict(stored)
    for prefix, model in _models_in(module):
        given = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
        own = model.state_dict()
        if given.keys() - own.keys():
            given = _converted(model, own, given)
        # Indices follow from the config, and only some versions store them.
        indices = {name: tensor for name, tensor in own.items() if not tensor.is_floating_point()}
        given = {name: tensor for name, tensor in given.items() if name in own or tensor.is_floating_point()}
        state = _replaced(state, prefix, indices | given)
    return state


def _models_in(module: nn.Module) -> list[tuple[str, Any]]:
    found = ((name, part) for name, part in module.named_modules() if isinstance(part, ImageFeatures))
    return [(f"{name}.model.".lstrip("."), part.model) for name, part in found]


def _replaced(state: Mapping[str, Tensor], prefix: str, part: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In the same place, since an optimizer's state goes by the order."""
    result: dict[str, Tensor] = {}
    waiting = {prefix + name: tensor for name, tensor in part.items()}
    for name, tensor in state.items():
        result |= waiting if name.startswith(prefix) else {name: tensor}
        waiting = {} if name.startswith(prefix) else waiting
    return result


def _reverted(model: Any, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In the order of `own`. Before version 5, the library has the same names in memory as on disk."""
    if int(library().__version__.partition(".")[0]) < 5 or not isinstance(model, library().PreTrainedModel):
        return dict(own)
    on_disk = require("transformers.core_model_loading", "adapt").revert_weight_conversion(model, dict(own))
    places = {tensor.data_ptr(): place for place, tensor in enumerate(own.values())}
    return dict(sorted(on_disk.items(), key=lambda item: places.get(item[1].data_ptr(), len(places))))


def _converted(model: Any, own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Most tensors are only renamed. For those that are cut or joined, numbering their cells shows where each goes."""
    names = {(tensor.data_ptr(), tensor.shape): name for name, tensor in own.items()}
    renamed = {name: names.get((tensor.data_ptr(), tensor.shape)) for name, tensor in _reverted(model, own).items()}
    state = {renamed.get(name) or name: tensor for name, tensor in given.items()}
    joined = [name for name, own_name in renamed.items() if own_name is None]
    if not joined or not all(name in state for name in joined):
        return state
    rest = {name: tensor for name, tensor in own.items() if name not in renamed.values()}
    sizes = [tensor.numel() for tensor in rest.values()]

    def cut(cells: Tensor) -> dict[str, Tensor]:
        return {name: part.view(rest[name].shape) for name, part in zip(rest, cells.split(sizes), strict=True)}

    cells = torch.empty(sum(sizes))
    for name, numbers in _reverted(model, cut(torch.arange(len(cells)))).items():
        cells[numbers] = state.pop(name).float()
    state |= cut(cells)
    return {name: state[name] for name in [*own, *state] if name in state}
