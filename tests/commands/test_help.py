"""--help, and mistyped flags."""

import re

import pytest
from helpers import ROOT, finish, moco, refusal, start, succeed

from common.options import flag
from moco.commands.table import COMMANDS


def listed(command, capsys, how="--help"):
    with pytest.raises(SystemExit):
        moco(command, how)
    return re.findall(r"^  (?:-\w[^-\n]*|--(?:learning-rate|wd)[^-\n]*)?(--[\w-]+)", capsys.readouterr().out, re.M)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_at_most_25_flags_and_help_all_every_flag_once(capsys, command):
    assert 1 < len(set(listed(command, capsys)) - {"--help", "--help-all"}) <= 25
    flags = [flag(name) for name, spec in COMMANDS[command].specs.items() if not spec.metadata["positional"]]
    others = ["--help", "--help-all", *(["--config"] if COMMANDS[command].recipes else [])]
    assert sorted(listed(command, capsys, "--help-all")) == sorted([*flags, *others])


@pytest.mark.parametrize("words", ["export --workers 1", "pack --arch resnet18", "check --output-dir x"])
def test_a_flag_that_would_do_nothing_is_refused(capsys, words):
    assert "unknown flag" in refusal(capsys, *words.split())


def test_check_prints_the_data_before_the_settings(images, capsys):
    succeed("check", images, "--config", "auto", "--dry-run")
    topics = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert topics[0] == "data"
    assert topics.index("duplicates") < topics.index("auto")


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
