"""The `moco` command."""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from common.options import did_you_mean

# Each module is imported only when its command is run, so that the list shows at once.
_COMMANDS = {
    "demo": ("moco.demo", "pretrain and probe on bundled images"),
    "check": ("moco.commands.check", "look a data set over before training on it"),
    "pack": ("moco.commands.pack", "write resized tar shards, for huge photos or slow disks"),
    "pretrain": ("moco.pretrain.setup", "pretrain an encoder (main_moco.py)"),
    "lincls": ("moco.lincls.setup", "evaluate it with a linear classifier (main_lincls.py)"),
    "knn": ("moco.commands.knn", "evaluate it with nearest neighbours"),
    "neighbours": ("moco.commands.neighbours", "draw images beside their nearest neighbours"),
    "report": ("moco.commands.report", "write one HTML page about one or more runs"),
    "embed": ("moco.commands.embed", "write each image's features to .npz or .csv"),
    "export": ("moco.commands.export", "convert the backbone for torchvision, timm, ONNX and others"),
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: moco COMMAND [--help]\n")
        print("\n".join(f"  {command:<12}{about}" for command, (_, about) in _COMMANDS.items()))
        return 0
    if name not in _COMMANDS:
        print(f"error: unknown command {name!r}{did_you_mean(name, _COMMANDS) or '; see moco --help'}", file=sys.stderr)
        return 2
    try:
        return int(import_module(_COMMANDS[name][0]).main(rest, f"moco {name}"))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
