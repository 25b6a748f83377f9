"""Reading the tensors of a file that holds other Python objects too. Those are never built, and nothing in it runs."""

import pickle
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import torch

from common import torch_private


class Unbuilt(dict[Any, Any]):
    """Takes an object's place, and keeps only its attributes and items."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(args[0] if args and isinstance(args[0], dict) else {})

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: Any, **kwargs: Any) -> "Unbuilt":
        return Unbuilt()

    def extend(self, items: Any) -> None:
        """It may stand for a list."""

    append = add = extend


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (rebuild := torch_private.TENSOR_REBUILDERS.get(f"{module}.{name}")) is not None:
            return lambda *args: rebuild(*args)  # so that the file can't set attributes of torch's own function
        return type("Unbuilt", (Unbuilt,), {})


def load_tensors(path: Path) -> Any:
    """Only for a file that torch's own safe reader has refused for an object in it, and so is a plain pickle."""

    def load(file: IO[bytes], **settings: Any) -> Any:
        return _Unpickler(file, **settings).load()

    restricted = ModuleType("restricted")
    vars(restricted).update(Unpickler=_Unpickler, load=load)
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)
