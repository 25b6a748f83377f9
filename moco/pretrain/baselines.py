"""The weights that a run must beat to have been worth it: those that it began with, and its teacher."""

from torch import nn

from moco.checkpoints.weights import Weights
from moco.engine.run import Run
from moco.evaluate import comparison, verdict
from moco.evaluate.encoder import Encoder
from moco.evaluate.knn import can_score

_SECONDS, _SHARE_OF_TIME = 30.0, 0.04  # for each, without --time and with it


def score_baselines(run: Run, start: Weights | None, teacher: Encoder | None, custom: nn.Module | None) -> None:
    """Once for a run. Without labels, it records that there are none to compare with."""
    if (start is None and teacher is None) or "baselines" in run.state.results:
        return
    rows = run.state.results["baselines"] = []
    if not can_score(run.samples):
        return
    options, encoders = run.options, {}
    if start is not None:
        encoders[verdict.START] = Encoder.beside(run.settings, start, **vars(run.settings.spec))
        if start.spec.image_size != options.image_size and custom is None:
            encoders[verdict.START_AT_ITS_SIZE] = Encoder.beside(run.settings, start, arch=options.arch)
    if teacher is not None:
        encoders[verdict.TEACHER] = teacher
    seconds = _SHARE_OF_TIME * options.seconds if options.seconds else _SECONDS
    for name, encoder in encoders.items():
        with encoder.open(run.data, run.skipped, None if encoder is teacher else custom) as (backbone, extractor):
            row = comparison.score_baseline(backbone, extractor, run.samples, options, seconds)
        rows.append({"name": name, "weights": str(encoder.weights.path)} | row)
