"""The weights that a run must beat to have been worth it: those that it began with, and its teacher."""

from torch import nn

from moco.checkpoints.format import Checkpoint
from moco.config.options import ENCODER_SETTINGS
from moco.engine.run import Run
from moco.evaluate import comparison, verdict
from moco.evaluate.encoder import Encoder
from moco.samples.data import Data

_SECONDS, _SHARE_OF_TIME = 30.0, 0.04  # for each rival, without --time and with it


def score_rivals(
    run: Run, data: Data, start: Checkpoint | None, teacher: Encoder | None, custom: nn.Module | None
) -> None:
    """Once for a run, and only with labels."""
    options, rivals = run.options, {}
    if start is not None:
        as_ours = {name: getattr(options, name) for name in ENCODER_SETTINGS}
        rivals[verdict.START] = Encoder.beside(options, start, **as_ours)
        at_its_size = Encoder.beside(options, start, arch=options.arch)
        if at_its_size.options.image_size != options.image_size and custom is None:
            rivals[verdict.START_AT_ITS_SIZE] = at_its_size
    if teacher is not None:
        rivals[verdict.TEACHER] = teacher
    if not rivals or "rivals" in run.state.results:
        return
    rows, seconds = [], _SHARE_OF_TIME * options.seconds if options.seconds else _SECONDS
    for name, rival in rivals.items() if data.samples.labelled else ():
        with rival.open(data, run.skipped, None if rival is teacher else custom) as (backbone, extractor):
            row = comparison.score_rival(backbone, extractor, data.samples, options, seconds)
        rows.append({"name": name, "weights": str(rival.weights.path)} | row)
    run.state.results["rivals"] = rows
