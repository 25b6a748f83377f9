"""The manual's links lead somewhere, and its commands' flags exist."""

import re
import shlex

import pytest
from helpers import ROOT

from moco.commands.table import COMMANDS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {"python main_moco.py": "moco pretrain", "python main_lincls.py": "moco lincls"}


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_its_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "extending.md"], ids=lambda page: page.name)
def test_commands_are_accepted(page):
    """Those of extending.md have flags that its reader has just added."""
    text = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S))
    for script, command in SCRIPTS.items():
        text = text.replace(script, command)
    for line in re.findall(r"^moco (.*)", text, re.M):
        name, *words = shlex.split(line, comments=True)
        COMMANDS[name].parse(words)
