"""The package, outside the checkout and beside other people's code."""

import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, finish, losses, start

pytestmark = pytest.mark.slow
OWN_COMMON = {
    "a module": ("common.py", "import common; assert common.dist == 'mine'"),
    "a package": ("common/__init__.py", "import common; assert common.dist == 'mine'"),
    "a folder": (
        "common/options.py",
        "from common import options, dist; assert (options.dist, dist.rank()) == ('mine', 0)",
    ),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    finish(start("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT))
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def with_only(site, code, *args, status=0):
    """The checkout is on the path too, if it is installed for editing."""
    setup = f"import sys; sys.path[:] = [p for p in sys.path if p != {str(ROOT)!r}]\n"
    return finish(start("-c", setup + code, *args, env={"PYTHONPATH": str(site)}), status)


def write_own(name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("dist = 'mine'\n")


def test_the_wheel_finds_its_recipes_and_runs_the_demo(site, images, tmp_path):
    code = """
import common.dist, moco.api, moco.cli
from common import dist
from common.dist import rank_zero_only
assert dist is common.dist is moco.api.dist
assert all("site" in module.__file__.split("/") for module in (dist, moco))
small = "-a convnet --image-size 16 -b 8 --moco-k 16 --max-steps 2 --output-dir run".split()
assert moco.cli.main(["pretrain", "--config", "mocov2", sys.argv[1], *small]) == 0
assert moco.cli.main(["report", "run"]) == 0
sys.exit(moco.cli.main(["demo", "--epochs", "1"]))
"""
    output = with_only(site, code, images)
    assert losses(tmp_path / "run")
    assert "before   after" in output


def test_the_example_methods_need_only_the_wheel(site):
    with_only(site, "sys.path.append(sys.argv[1]); import byol, dino", ROOT / "docs/examples")


@pytest.mark.parametrize("kind", OWN_COMMON)
def test_the_wheel_and_a_projects_own_common_leave_each_other_alone(site, kind):
    name, check = OWN_COMMON[kind]
    write_own(name)
    assert "usage: moco check" in with_only(site, f"from moco import cli\n{check}\ncli.main(['check', '--help'])")


@pytest.mark.parametrize("name", ["common.py", "common/__init__.py", "common/options.py"])
def test_a_checkout_names_the_file_that_hides_its_common(tmp_path, name):
    write_own(name)
    last_line = finish(start("-c", "import moco"), 1).splitlines()[-1]
    assert f"{name} hides {ROOT}/common" in last_line


def test_a_checkout_leaves_a_projects_common_folder_visible():
    write_own("common/mine.py")
    assert finish(start("-c", "import moco.cli; from common import mine; print(mine.dist)")) == "mine\n"
