"""A method takes one file and one line, as docs/architecture.md says."""

import re
import shutil

import numpy as np
import pytest
from helpers import PROBE, ROOT, TINY, assert_same_run, finish, load, losses, rows, start, summary

pytestmark = pytest.mark.slow

# Three views of two sizes, of which a small one is shuffled, and a key encoder that is no momentum copy.
TEACHER = """
import torch.nn.functional as F
from dataclasses import replace
from common import dist
from moco.methods.method import Method
from moco.models.backbones import ConvNet

class Taught(Method):
    encoder_name = "student"

    def __init__(self, options, new_encoder):
        super().__init__(options, new_encoder)
        self.student = new_encoder(num_classes=options.moco_dim)
        self.teacher = ConvNet(options.moco_dim).requires_grad_(False)

    @classmethod
    def view_plans(cls, options):
        large, _ = super().view_plans(options)
        return [large, replace(large, size=8), replace(large, size=8, shuffled=True)]

    def loss(self, inputs):
        large, small, shuffled = inputs.views
        assert [view.shape[-1] for view in inputs.views] == [16, 8, 8]
        targets = dist.all_gather(self.teacher(large))
        mine = dist.share(len(targets))
        pairs = ((small, targets[mine]), (shuffled, targets[inputs.shuffle][mine]))
        return {"loss": sum(F.mse_loss(self.encode(self.student, view), target) for view, target in pairs)}
"""

# It draws from every global generator in its step, and exports its key encoder.
MASKED = """
import copy, random
import numpy as np, torch, torch.nn.functional as F
from moco.methods.method import Method, momentum_update

class Masked(Method):
    encoder_name = "student"
    exported_name = "average"

    def __init__(self, options, new_encoder):
        super().__init__(options, new_encoder)
        self.student = new_encoder(num_classes=options.moco_dim)
        self.average = copy.deepcopy(self.student).requires_grad_(False)

    def loss(self, inputs):
        first, second = inputs.views
        momentum_update(self.average, self.student, inputs.schedules["momentum"])
        mask = torch.rand_like(first) < (random.random() + np.random.rand()) / 2
        loss = F.mse_loss(F.dropout(self.student(first * mask)), self.average(second))
        return {"loss": loss, "kept": mask.float().mean()}
"""


@pytest.fixture
def extended(tmp_path):
    """Adds a method to a copy of the checkout, and returns a function that runs commands there."""

    def extend(name, source, line):
        for part in ("moco", "common", "configs"):
            shutil.copytree(ROOT / part, tmp_path / "copy" / part)
        (tmp_path / f"copy/moco/methods/{name}.py").write_text(source)
        table = tmp_path / "copy/moco/methods/table.py"
        table.write_text(table.read_text().replace("METHODS = {\n", f"METHODS = {{\n    {line}\n"))

        def run(*commands):
            lists = [list(map(str, command)) for command in commands]
            (tmp_path / "go.py").write_text(
                f"from moco import cli\nif __name__ == '__main__':\n    assert not any(map(cli.main, {lists}))"
            )
            return finish(start("go.py", env={"PYTHONPATH": str(tmp_path / "copy")}))

        return run

    return extend


def test_the_docs_example_trains_resumes_probes_and_exports(extended, images, tmp_path):
    (line,) = re.findall(r'^"byol": .*', (ROOT / "docs/architecture.md").read_text(), re.M)
    run = extended("byol", (ROOT / "docs/examples/byol.py").read_text(), line)
    command = ("pretrain", images, *TINY, "--method", "byol", "--moco-mlp-dim", 32, "--lr", 3, "--output-dir")
    log = run(
        (*command, "whole"),
        (*command, "broken", "--max-steps", 5),
        (*command, "broken"),
        (*command, "two", "--nprocs", 2, "--max-steps", 3),
        ("pretrain", images, "--config", "auto", "--method", "byol", "--epochs", 1, "--output-dir", "auto"),
        ("lincls", "--pretrained", "whole", *PROBE, "--output-dir", "probe"),
        ("export", "whole", "--format", "safetensors"),
        ("embed", "whole", "-o", "ours.npz", "--precision", "fp32"),
        ("embed", "backbone.safetensors", images, "--image-size", 16, "-o", "exported.npz", "--precision", "fp32"),
        ("check", images, "--method", "byol"),
        ("report", "whole"),
    )
    assert "--moco-k has no effect with --method byol" in log
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert losses(tmp_path / "whole")[-1] < 0.8 * losses(tmp_path / "whole")[0]
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "whole")[:3], rel=1e-4)
    assert sum("cosine" in row for row in rows(tmp_path / "whole")) == 12
    assert summary(tmp_path / "probe")["top1"] > 50
    np.testing.assert_array_equal(np.load("ours.npz")["features"], np.load("exported.npz")["features"])
    trained, probed = (load(tmp_path / run)["state_dict"] for run in ("whole", "probe"))
    assert probed["module.features.0.weight"].equal(trained["module.online.features.0.weight"])


def test_there_is_room_for_more_views_of_other_sizes_and_a_frozen_key_encoder(extended, images, tmp_path):
    run = extended("taught", TEACHER, '"taught": Entry("taught.Taught"),')
    command = ("pretrain", images, *TINY, "--method", "taught", "--output-dir")
    run((*command, "start", "--max-steps", 0), (*command, "one"), (*command, "two", "--nprocs", 2))
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)
    before, after = (load(tmp_path / run)["state_dict"] for run in ("start", "one"))
    assert before["module.teacher.fc.weight"].equal(after["module.teacher.fc.weight"])
    assert not before["module.student.fc.weight"].equal(after["module.student.fc.weight"])


@pytest.mark.parametrize("processes", [1, 2])
def test_a_method_that_draws_random_numbers_resumes_exactly(extended, images, tmp_path, processes):
    run = extended("masked", MASKED, '"masked": Entry("masked.Masked"),')
    command = ("pretrain", images, *TINY, "--method", "masked", "--nprocs", processes, "--output-dir")
    run((*command, "whole"), (*command, "broken", "--max-steps", 5), (*command, "broken"))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert len({row["kept"] for row in rows(tmp_path / "whole") if "kept" in row}) == 12
    assert load(tmp_path / "whole")["encoder"] == "average"
