"""From what the user gave to pretraining's request. The run, --dry-run, `moco check` and the API all start here."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from common.errors import UsageError
from common.options import Given, flag
from moco.checkpoints.format import PRETRAIN
from moco.checkpoints.weights import load_weights
from moco.config.resolve import Derived, Facts, Origin, Resolved
from moco.engine.resume import Request, load_resumed
from moco.methods.table import METHOD_FLAGS, METHODS, PretrainOptions
from moco.pretrain import auto


def request_for(given: Given, cls: type[PretrainOptions] = PretrainOptions) -> Request[Any]:
    resumed = load_resumed(given.settings.get("resume"), PRETRAIN)
    if resumed is not None and resumed.optimizer is None:
        raise UsageError(f"{resumed.path} holds no optimizer, so it can't be resumed: start from it with --init-from")
    weights = load_weights(given.settings["init_from"]) if given.settings.get("init_from") else None
    return Request(PRETRAIN, cls, given, weights, resumed, derive)


def derive(options: PretrainOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
    derived = auto.derive(options, fixed, facts) if options.auto else {}
    options = replace(options, **{name: choice.value for name, choice in derived.items()})
    return derived | METHODS[options.method].load().derive(options, facts.devices)


def unused_flags(resolved: Resolved[PretrainOptions]) -> Iterator[str]:
    """Warnings. A run's config.yaml lists every setting, so in a recipe only other values than the default count."""
    options = resolved.options
    for name in sorted(METHOD_FLAGS - METHODS[options.method].flag_names()):
        origin, is_default = resolved.origins[name], getattr(options, name) == getattr(PretrainOptions, name)
        if origin == Origin.TYPED or (origin == Origin.RECIPE and not is_default):
            owners = " and ".join(method for method, entry in METHODS.items() if name in entry.flag_names())
            yield f"{flag(name)} has no effect with --method {options.method}: it belongs to --method {owners}"
