"""The resolver of settings. It is pure, so these tests need no files."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT

from common.errors import UsageError
from common.options import Given, Scope, option
from moco.config.lincls import LinclsOptions
from moco.config.resolve import Facts, Origin, differences, go_on, resolve
from moco.config.spec import EncoderSpec
from moco.methods.table import METHOD_OPTIONS, AdaptOptions, QueueOptions
from moco.pretrain.settings import decide, method_class, warnings_about

FACTS = Facts(images=5000, side=32, mean=(0.5,) * 3, std=(0.2,) * 3, value_range=(0.0, 9.0))


@dataclass(frozen=True)
class NextRelease(QueueOptions):
    """It has changed a default, and added a setting."""

    moco_t: float = 0.5
    novelty: int = option(3, "")


def begun(settings):
    stored = settings.options.settings(Scope.RECIPE, Scope.RUN)
    return SimpleNamespace(path=Path("run"), settings=stored, origins=settings.origins, spec=settings.spec)


def run_of(typed):
    return begun(decide(Given(typed), None, FACTS))


def weights(**settings):
    return SimpleNamespace(spec=EncoderSpec.of(settings), trained_with=settings)


def test_each_layer_beats_the_one_below_and_is_named():
    start = weights(arch="resnet34", stem="small", mean=[0.1] * 3, lr=5.0, bands=[1])
    given = Given(typed={"stem": "standard", "moco_t": 0.3, "vit_heads": None}, recipe={"moco_t": 0.2, "mean": [0] * 3})
    settings = decide(given, start, FACTS)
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
    assert {name: (getattr(settings.options, name), settings.origins[name]) for name in expected} == expected


def test_it_is_pure(monkeypatch):
    given = Given({"auto": True, "data": "no such folder"})
    first = decide(given, None, FACTS)
    for name in ("builtins.open", "os.stat", "torch.cuda.is_available", "common.dist.device", "common.dist.world_size"):
        monkeypatch.setattr(name, None)
    again = decide(given, None, FACTS)
    monkeypatch.undo()
    assert again == first
    assert given == Given({"auto": True, "data": "no such folder"})


def test_a_probe_takes_the_data_and_its_reading_from_the_weights():
    options = resolve(LinclsOptions, Given({}), weights(data="photos", bands=[1], epochs=7, image_size=32)).options
    assert (options.data, options.bands, options.image_size, options.epochs) == ("photos", (1,), 32, 100)


def test_a_resume_may_only_add_epochs():
    run, given = run_of({"lr": 0.5, "epochs": 3}), Given({"epochs": 4, "print_freq": 1})
    assert differences(QueueOptions, given, None, run, is_resume=True) == ""
    options = go_on(QueueOptions, given, run, is_resume=True).options
    assert (options.lr, options.epochs, options.print_freq) == (0.5, 4, 1)
    for typed, cause in (({"epochs": 2}, "--epochs 3 there, 2 here"), ({"lr": 0.03}, "--lr 0.5 there, 0.03 here")):
        assert differences(QueueOptions, Given(typed), None, run, is_resume=True) == cause


@pytest.mark.parametrize("typed", [{}, {"auto": True}, {"moco_t": 0.07, "lr": 0.1}, {"auto": True, "moco_t": 0.07}])
def test_a_run_goes_on_by_the_same_command_after_defaults_have_changed(typed):
    given = Given(typed | {"method": "queue"})
    run = run_of(given.typed)
    assert differences(NextRelease, given, None, run, is_resume=False) == ""
    later = go_on(NextRelease, given, run, is_resume=False)
    assert later.options.settings(Scope.RECIPE, Scope.RUN) == run.settings | {"novelty": 3}


@pytest.mark.parametrize(("typed", "now"), [({}, "0.03 here"), ({"auto": True}, "left to auto here")])
def test_a_flag_that_is_left_out_is_a_changed_recipe(typed, now):
    run = run_of(typed | {"lr": 0.5})
    cls = method_class(run.settings).Options
    assert differences(cls, Given(typed), None, run, is_resume=False) == f"--lr 0.5 there, {now}"


def test_a_run_does_not_go_on_without_a_setting_that_it_was_given():
    run = begun(resolve(NextRelease, Given({"novelty": 5})))
    with pytest.raises(UsageError, match="--novelty, which this version of the code does not have"):
        go_on(QueueOptions, Given({}), run, is_resume=True)


@pytest.mark.parametrize("cls", [*METHOD_OPTIONS, LinclsOptions])
def test_no_default_has_changed_since_the_first_release(cls):
    """A run that is older than a setting goes on with its default, so the migration must fill in a changed one's."""
    released = json.loads((ROOT / "tests/release/defaults.json").read_text())
    then, now = released["lincls" if cls is LinclsOptions else "pretrain"], cls().settings(Scope.RECIPE)
    assert len(now.keys() & then.keys()) > 35
    assert {name: value for name, value in now.items() if name in then} == {n: then[n] for n in now if n in then}


def test_a_methods_setting_is_its_own():
    @dataclass(frozen=True)
    class Other(QueueOptions):
        teacher_t: float = option(0.5, "")
        epochs: int = 7

    assert (Other().teacher_t, AdaptOptions().teacher_t) == (0.5, 0.04)
    assert (Other().epochs, QueueOptions().epochs) == (7, 200)
    with pytest.raises(UsageError, match="--epochs must be at least 1"):
        resolve(Other, Given({"epochs": 0}))


@pytest.mark.parametrize(
    ("typed", "recipe", "named"),
    [
        ({"method": "v3", "moco_k": 65536, "mlp": True}, {}, ["--mlp", "--moco-k"]),
        ({"method": "v3"}, {"symmetric": True, "moco_k": 65536}, ["--symmetric"]),
        ({"moco_k": 8, "moco_dim": 8}, {}, []),
    ],
)
def test_the_references_flags_and_a_recipes_pass_with_another_method(typed, recipe, named):
    given = Given(typed, recipe)
    assert [text.split()[0] for text in warnings_about(given, decide(given, None, FACTS))] == named


@pytest.mark.parametrize("typed", [{"method": "adapt", "teacher_t": 0.1}, {"teacher_size": 64}])
def test_a_teachers_flag_is_refused_without_one(typed):
    with pytest.raises(UsageError, match="has no effect without --teacher"):
        decide(Given(typed), None, FACTS)
    assert decide(Given({"method": "adapt"}, typed), None, FACTS).options.method == "adapt"
