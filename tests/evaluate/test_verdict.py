"""Whether a run worked is decided by the paired interval of its gain."""

import numpy as np
import pytest
from helpers import rows, summary

from moco.evaluate.result import Result
from moco.evaluate.scores import paired_gain
from moco.evaluate.verdict import judge


@pytest.mark.parametrize(("right_at_the_end", "opening"), [(16, "No clear gain"), (28, "It worked")])
def test_one_more_image_of_30_is_no_gain(right_at_the_end, opening):
    images = np.arange(30)
    low, high = paired_gain(images < right_at_the_end, images < 15, images)["gain_interval"]
    last = {"step": 9, "knn_top1": right_at_the_end / 0.3, "knn_gain_low": low, "knn_gain_high": high}
    result = Result.of({"finished": True, **last})
    assert judge(result, [{"step": 0, "knn_top1": 50}, last], "run").lines[0].startswith(opening)


@pytest.mark.slow
def test_a_run_logs_that_interval_around_its_gain(pretrained):
    first, *_, last = (row for row in rows(pretrained) if "knn_top1" in row)
    assert last["knn_gain_low"] < last["knn_top1"] - first["knn_top1"] < last["knn_gain_high"]
    assert "interval" in judge(Result.of(summary(pretrained)), rows(pretrained), "run").lines[0]
