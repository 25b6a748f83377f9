"""--help, and mistyped flags."""

import re
from dataclasses import fields

import pytest
from helpers import ROOT, finish, moco, start

from common.options import flag
from moco.commands.table import COMMANDS


def listed(command, capsys):
    with pytest.raises(SystemExit):
        moco(command, "--help")
    return re.findall(r"^  (?:-\w[^-\n]*|--(?:learning-rate|wd)[^-\n]*)?(--[\w-]+)", capsys.readouterr().out, re.M)


@pytest.mark.parametrize(
    ("command", "most"), [("check", 35), ("export", 15), ("demo", 15), ("embed", 25), ("pack", 15)]
)
def test_a_command_lists_only_the_flags_that_make_sense_for_it(capsys, command, most):
    assert 3 < len(listed(command, capsys)) <= most


@pytest.mark.parametrize("command", ["pretrain", "lincls"])
def test_training_lists_every_flag_once_with_the_common_ones_first(capsys, command):
    flags, specs = listed(command, capsys), fields(COMMANDS[command].options)
    assert sorted(flags) == sorted(
        ["--help", "--config", *(flag(s.name) for s in specs if not s.metadata["positional"])]
    )
    assert {"--config", "--epochs", "--batch-size"} <= set(flags[:10])


def test_every_flag_that_the_table_names_exists():
    for command in COMMANDS.values():
        assert set((command.more or "").split()) <= {spec.name for spec in fields(command.options)}


def test_help_and_a_mistyped_flag_answer_without_torch():
    code = """
import contextlib, runpy, sys
from moco import cli
from moco.commands.table import COMMANDS
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        cli.main([name, "--help"])
    assert cli.main([name, "--outptu"]) == 2
for script in sys.argv[1:]:
    sys.argv = [script, "--epochs", "many"]
    with contextlib.suppress(SystemExit):
        runpy.run_path(script, run_name="__main__")
assert "torch" not in sys.modules
"""
    output = finish(start("-c", code, ROOT / "main_moco.py", ROOT / "main_lincls.py"))
    assert "did you mean --output" in output
    assert output.count("--epochs must be a whole number") == 2
