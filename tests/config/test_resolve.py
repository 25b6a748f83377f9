"""The resolver of settings. It is pure, so these tests need no files."""

from dataclasses import dataclass, fields
from pathlib import Path

import pytest

from common.errors import UsageError
from common.options import Given, Scope, option
from moco.config import released
from moco.config.lincls import LinclsOptions
from moco.config.resolve import Derived, Facts, Origin, Stored, resolve
from moco.methods.table import PretrainOptions
from moco.pretrain.settings import derive, unused_flags

FACTS = Facts(images=5000, side=32, mean=(0.5,) * 3, std=(0.2,) * 3, pixels={"value_range": (0.0, 9.0)})


@dataclass(frozen=True)
class NextRelease(PretrainOptions):
    """It has changed a default, and added a setting."""

    moco_t: float = option(0.5, "")
    novelty: int = option(3, "")


def other_rules(options, fixed, facts):
    return {"lr": Derived(99.0, "new"), "novelty": Derived(7, "new"), "bn_groups": Derived(2)}


def run_of(typed, cls=PretrainOptions, *, with_origins=True):
    resolved = resolve(cls, Given(typed), facts=FACTS, derive=derive)
    settings = resolved.options.settings(Scope.RECIPE, Scope.RUN)
    return Stored(Path("run/last.pth.tar"), settings, origins=resolved.origins if with_origins else {})


def test_each_layer_beats_the_one_below_and_is_named():
    weights = Stored(Path("w"), {"arch": "resnet34", "stem": "small", "mean": [0.1] * 3, "lr": 5.0, "bands": [1]})
    given = Given(typed={"stem": "standard", "moco_t": 0.3, "vit_heads": None}, recipe={"moco_t": 0.2, "mean": [0] * 3})
    resolved = resolve(PretrainOptions, given, weights=weights, facts=FACTS, derive=derive)
    expected = {
        "lr": (0.03, Origin.DEFAULT),
        "bands": (None, Origin.DEFAULT),
        "value_range": ((0, 9), Origin.DERIVED),
        "bn_groups": (8, Origin.DERIVED),
        "arch": ("resnet34", Origin.WEIGHTS),
        "mean": ((0, 0, 0), Origin.RECIPE),
        "stem": ("standard", Origin.TYPED),
        "moco_t": (0.3, Origin.TYPED),
    }
    assert {name: (getattr(resolved.options, name), resolved.origins[name]) for name in expected} == expected


def test_it_is_pure(monkeypatch):
    given = Given({"auto": True, "data": "no such folder"})
    first = resolve(PretrainOptions, given, facts=FACTS, derive=derive)
    for name in ("builtins.open", "os.stat", "torch.cuda.is_available", "common.dist.device", "common.dist.world_size"):
        monkeypatch.setattr(name, None)
    again = resolve(PretrainOptions, given, facts=FACTS, derive=derive)
    monkeypatch.undo()
    assert again == first
    assert given == Given({"auto": True, "data": "no such folder"})


def test_a_probe_takes_the_data_and_its_reading_from_the_weights():
    weights = Stored(Path("w"), {"data": "photos", "bands": [1], "epochs": 7, "image_size": 32})
    options = resolve(LinclsOptions, Given({}), weights=weights).options
    assert (options.data, options.bands, options.image_size, options.epochs) == ("photos", (1,), 32, 100)


def test_a_resume_may_only_add_epochs():
    run = run_of({"lr": 0.5, "epochs": 3})
    options = resolve(PretrainOptions, Given({"epochs": 4, "print_freq": 1}), resumed=run).options
    assert (options.lr, options.epochs, options.print_freq) == (0.5, 4, 1)
    for typed, cause in (({"epochs": 2}, "--epochs 3 there, 2 here"), ({"lr": 0.03}, "--lr 0.5 there, 0.03 here")):
        with pytest.raises(UsageError, match=cause):
            resolve(PretrainOptions, Given(typed), resumed=run)


@pytest.mark.parametrize("with_origins", [False, True], ids=["the first release", "this one"])
@pytest.mark.parametrize("typed", [{}, {"auto": True}, {"moco_t": 0.07, "lr": 0.1}, {"auto": True, "moco_t": 0.07}])
def test_a_run_goes_on_by_the_same_command_after_defaults_and_rules_have_changed(typed, with_origins):
    run = run_of(typed, with_origins=with_origins)
    assert resolve(NextRelease, Given(typed)).naming() == resolve(PretrainOptions, Given(typed)).naming()
    later = resolve(NextRelease, Given(typed), earlier=run, facts=FACTS, derive=other_rules)
    assert later.options.settings(Scope.RECIPE, Scope.RUN) == run.settings | {"novelty": 3}


def test_so_does_a_run_that_began_under_a_default_which_has_come_and_gone():
    assert resolve(PretrainOptions, Given({}), earlier=run_of({}, NextRelease), facts=FACTS).options.moco_t == 0.5


def test_a_flag_that_is_left_out_is_a_changed_recipe():
    with pytest.raises(UsageError, match=r"--lr 0\.5 there, 0\.03 here"):
        resolve(PretrainOptions, Given({}), earlier=run_of({"lr": 0.5}), facts=FACTS)


def test_only_settings_that_say_something_name_a_run():
    def naming(**typed):
        return resolve(PretrainOptions, Given(typed)).naming()

    assert naming(lr=0.03, bn_groups=8, workers=3, max_steps=1) == {}
    assert naming(lr=0.1, bn_groups=4) == {"lr": 0.1, "bn_groups": 4}
    assert naming(auto=True, lr=0.03, seed=0) == {"auto": True, "lr": 0.03}


@pytest.mark.parametrize("cls", [PretrainOptions, LinclsOptions])
def test_no_default_has_changed_since_the_first_release(cls):
    """One may, but then --help, the docs and the reference's flags are at stake: decide, and change this test."""
    assert cls(**released.RULES).settings(Scope.RECIPE) == released.defaults(cls)
    assert len(fields(cls)) > len(released.defaults(cls))


@pytest.mark.parametrize(
    ("typed", "recipe", "named"),
    [
        ({"method": "v3", "moco_k": 65536, "mlp": True}, {}, ["--mlp", "--moco-k"]),
        ({"predictor": False}, {}, ["--predictor"]),
        ({"method": "v3"}, {"mlp": True, "moco_k": 65536}, ["--mlp"]),
        ({"moco_k": 8, "moco_dim": 8}, {}, []),
    ],
)
def test_another_methods_flags_draw_a_warning(typed, recipe, named):
    assert [text.split()[0] for text in unused_flags(resolve(PretrainOptions, Given(typed, recipe)))] == named


def test_a_flag_that_is_left_out_under_auto_is_one_too():
    with pytest.raises(UsageError, match=r"--lr 0\.5 there"):
        resolve(PretrainOptions, Given({"auto": True}), earlier=run_of({"auto": True, "lr": 0.5}), facts=FACTS)


def test_a_run_does_not_go_on_without_a_setting_that_it_was_given():
    with pytest.raises(UsageError, match="--novelty, which this version of the code does not have"):
        resolve(PretrainOptions, Given({}), resumed=run_of({"novelty": 5}, NextRelease))
