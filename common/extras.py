"""Libraries that only some commands need."""

from importlib import import_module
from typing import Any

from common.errors import UsageError


def require(module: str, extra: str, *, least: tuple[int, int] | None = None) -> Any:
    advice = f"in the checkout, run pip install '.[{extra}]'"
    try:
        library = import_module(module)
    except ImportError:
        raise UsageError(f"this needs {module}: {advice}") from None
    if least and tuple(map(int, library.__version__.split(".")[:2])) < least:
        raise UsageError(f"this needs {module} {least[0]}.{least[1]} or later, not {library.__version__}: {advice}")
    return library
