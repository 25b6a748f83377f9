"""The `moco` command. torch is imported only once the flags have been read."""

import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from common import console
from common.errors import CommandError
from common.options import did_you_mean
from moco.commands.table import COMMANDS


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: moco COMMAND [--help]\n")
        print("\n".join(f"  {name:<12}{command.about}" for name, command in COMMANDS.items()))
        return 0
    if name not in COMMANDS:
        console.error(f"unknown command {name!r}{did_you_mean(name, COMMANDS) or '; see moco --help'}")
        return 2
    return run(name, rest, f"moco {name}")


def run(name: str, argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Returns the exit status."""
    try:
        given = COMMANDS[name].parse(argv, prog)
        return int(_imported(name).launch(name, given))
    except CommandError as error:
        console.error(str(error))
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _imported(name: str) -> ModuleType:
    """Importing torch makes many objects that last, and searching them for garbage again and again is slow."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module(f"moco.commands.{name}")
        gc.freeze()
        gc.enable()
    return import_module("moco.commands.frame")
