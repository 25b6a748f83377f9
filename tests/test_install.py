"""The package, outside the checkout."""

import zipfile

from helpers import ROOT, finish, losses, start


def test_the_wheel_finds_its_recipes_and_runs_the_demo(images, tmp_path):
    finish(start("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT))
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    code = """
import sys, common, moco.cli
assert all("site" in module.__file__.split("/") for module in (common, moco))
small = "-a convnet --image-size 16 -b 8 --moco-k 16 --max-steps 2 --output-dir run".split()
assert moco.cli.main(["pretrain", "--config", "mocov2", sys.argv[1], *small]) == 0
sys.exit(moco.cli.main(["demo", "--epochs", "1"]))
"""
    output = finish(start("-c", code, images, env={"PYTHONPATH": str(tmp_path / "site")}))
    assert losses(tmp_path / "run")
    assert "before   after" in output
