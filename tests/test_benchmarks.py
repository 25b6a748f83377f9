"""What the benchmarks work out from their runs. No speed is asserted."""

import json
from collections import Counter

import pytest
from helpers import finish, save_tiny_vit, start, summary
from PIL import Image

from benchmarks import gpu_check
from benchmarks.recipes import Curve, table

pytestmark = pytest.mark.slow


def test_training_time_adds_up_each_window_at_its_own_speed(tmp_path):
    logged = [
        {"step": 0, "knn_top1": 20.0},
        {"step": 10, "images_per_second": 100.0},  # 500 images in 5 s
        {"step": 15, "knn_top1": 30.0},
        {"step": 20, "images_per_second": 25.0},  # 500 in 20 s
        {"step": 22, "images_per_second": 50.0},  # 100 in 2 s
        {"step": 22, "knn_top1": 40.0},
    ]
    (tmp_path / "config.yaml").write_text("batch_size: 50\n")
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in logged))
    assert Curve.of(tmp_path) == Curve([0, 15, 27], [20, 30, 40])


@pytest.mark.parametrize(
    ("knn", "verdict"),
    [
        ([20, 41, 42, 43], "10 s, 10% of its time"),
        ([20, 41, 39, 40], "30 s, 30% of its time"),
        ([20, 41, 42, 39], "never"),
    ],
)
def test_a_recipe_has_caught_up_only_once_it_stays_at_the_mark(knn, verdict):
    slow = {0: Curve([0, 50], [20, 90]), 1: Curve([0, 50, 100], [20, 45, 40])}
    assert table({"slow": slow, "fast": {1: Curve([0, 10, 20, 30], knn)}}).endswith(verdict)


def test_one_command_trains_each_recipe_and_plots_it(images, tmp_path):
    flags = "--seeds 3 --share 0.02 -a convnet --image-size 16 -b 16 --device cpu".split()
    output = finish(start("-m", "benchmarks.recipes", images, *flags))
    for (name, epochs), line in zip({"cifar10": 4, "cifar10-fast": 1}.items(), output.splitlines()[-3:-1], strict=True):
        run = summary(tmp_path / f"runs/recipes/{name}-3")
        assert run["epoch"] == epochs
        assert line.split()[:4] == [name, "3", f"{run['knn_top1_at_start']:.2f}", f"{run['knn_top1']:.2f}"]
    colours = {colour for _, colour in Image.open("runs/recipes/accuracy.png").convert("RGB").getcolors(1 << 20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # matplotlib's first two


def test_gpu_check_needs_a_gpu_unless_it_rehearses(images, tmp_path):
    command = ("-m", "benchmarks.gpu_check", images, images, "--tiles", images, "--vit", save_tiny_vit("vit"))
    assert "--rehearse" in finish(start(*command, env={"CUDA_VISIBLE_DEVICES": ""}), status=2)
    output = finish(start(*command, "--rehearse"), seconds=900)
    table = (tmp_path / "runs/gpu-check/results.md").read_text()
    assert output.endswith(table)
    assert "no measurement" in table.splitlines()[0]
    results = [row.split(" | ")[1] for row in table.splitlines()[6:]]
    kinds = [result.split()[0 if result.startswith(("kNN ", "linear ")) else 1] for result in results]
    assert Counter(kinds) == {"passed,": 1, "images/s": 14, "times": 1, "kNN": 3, "linear": 3, "steps": 1}


def test_a_part_that_hangs_or_fails_is_cut_off_and_named(tmp_path):
    def outcome(code):
        return gpu_check.run(gpu_check.Part("", "", 0, ["-c", code], str.strip), 3, tmp_path / "part.log", {})

    assert outcome("print('fine')") == (True, "fine")
    assert outcome("raise SystemExit('why')") == (False, "failed (see part.log): why")
    assert outcome("import time; print('so far'); time.sleep(999)") == (False, "cut off (see part.log): so far")
