"""Libraries that only some commands need."""

from importlib import import_module
from typing import Any

from common.errors import UsageError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(f"this needs {module}: in the checkout, run pip install '.[{extra}]'") from None
