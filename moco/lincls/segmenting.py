"""The probe of masks as a run: one pass for a sample of the patches, the solver, one pass to score, and one save."""

from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from common import dist, run_folder
from common.errors import UsageError
from common.log import log_row
from common.options import convert, flag, specs_of
from moco.checkpoints import files
from moco.checkpoints.format import Trained
from moco.checkpoints.names_on_disk import as_on_disk
from moco.checkpoints.weights import Head, Weights
from moco.config.lincls import IDLE_ON_MASKS, MASK_FLAGS, MASKS, SGD_FLAGS, LinclsOptions
from moco.config.options import refuse_idle
from moco.config.resolve import GIVEN, Origin, Settings
from moco.engine.request import Request
from moco.engine.run import Run
from moco.evaluate import scores
from moco.evaluate.encoder import frozen_backbone
from moco.evaluate.logistic import Heads
from moco.evaluate.patch_probe import PatchProbe
from moco.evaluate.pictures import mask_sheet
from moco.evaluate.result import Outcomes, Result
from moco.evaluate.segmenter import Segmenter
from moco.evaluate.tiles import Tiler, scale_for
from moco.evaluate.verdict import describe_in_full
from moco.images.masks import in_words
from moco.images.skipped import Skipped
from moco.models.heads import head_name, without_head
from moco.samples.data import Data, describe_data, list_samples
from moco.samples.layouts.draft import few
from moco.samples.legend import legend_of
from moco.samples.masks import Masks, as_labelled, check_masks, check_pairs, has_only_masks
from moco.samples.seen import NOTHING, Seen
from moco.samples.split import WithoutValidation, check_recorded, check_score, divide
from moco.samples.table import Role, Samples

_SHOWN = {"best": 1.0, "good": 0.75, "middling": 0.5, "poor": 0.25, "worst": 0.0}  # by their rank


def wants_masks(samples: Samples, options: LinclsOptions) -> bool:
    return has_only_masks(samples) if options.target is None else options.target == MASKS


def probe_masks(run: Run, request: Request, custom: nn.Module | None, *, is_baseline: bool) -> dict[str, Any]:
    options: LinclsOptions = run.options
    if not is_baseline:
        of_a_recipe = {name: request.given.recipe.get(name) for name in SGD_FLAGS}
        refuse_idle(of_a_recipe | dict(request.given.typed), IDLE_ON_MASKS)
    describe_data(run.data, run.settings)
    if run.resumed is not None:
        return _finished(run, request)
    check_masks(run.samples)
    decoder, spec = run.data.decoder(run.settings), run.settings.spec
    run.samples, seen = _divided(run.data, run.settings, run.lineage.backbone_seen, WithoutValidation.FOLDS)
    samples, masks = run.samples, Masks.of(run.samples, decoder)
    images = np.union1d(samples.teaching, samples.scoring)
    looks, side = dist.from_rank_zero(lambda: masks.survey(images), "to read the masks")
    legend = legend_of(looks, masks.lines, options.ignore_value, options.mask_values)
    is_sized = run.settings.origins["image_size"] in GIVEN
    derived = {"target": MASKS, "mask_scale": round(spec.image_size / side, 6) if is_sized else scale_for(side, spec)}
    run.record(**{name: value for name, value in derived.items() if getattr(options, name) is None})
    present = {value for look in looks for value in (*look.values, *look.indices)}
    if options.ignore_value and (absent := set(legend.ignored) - present):
        raise UsageError(f"--ignore-value {in_words(min(absent))} matches nothing in the masks")
    ignored = few(in_words(value) for value in legend.ignored if value in present)
    ignored = ignored and f"; not scored: the value {ignored}"
    log_row("masks", f"{len(looks):,}, of {len(legend.names):,} classes: {few(legend.names, 12)}{ignored}")
    backbone = without_head(frozen_backbone(request.weights, spec, custom))
    tiler = Tiler.of(backbone, spec, decoder, options.precision, run.options.mask_scale)
    by_folds = not len(samples.scoring)
    how = f"{options.folds}-fold cross-validation scores it" if by_folds else "the validation images score it"
    log_row("probe", f"{options.arch}, frozen; patches of whole images, at {tiler.scale:.0%} of their size; {how}")
    log_row("run folder", str(run.folder))
    if options.dry_run:
        dist.rank_zero_info("dry run: nothing was trained or written")
        return {}

    probe = PatchProbe(tiler, masks, legend, run.skipped)
    heads, fold_of = probe.fit(samples.teaching, options.folds, every_fold=by_folds)
    scored = samples.teaching[~samples.leaks[samples.teaching]] if by_folds else samples.scoring
    outcomes = probe.score(scored, heads, fold_of.__getitem__)
    summary = _figures(outcomes, probe)
    summary |= {"folds": len(heads.bias) - 1 if by_folds else None, "masks": masks.digest()}
    summary |= {"step": 1, "epoch": 1, "finished": True, "restarts": 0, "skipped": len(run.state.skipped)}
    summary["skipped_files"] = sorted(run.state.skipped.values())
    head = {f"{head_name(backbone)}.weight": heads.weight[-1], f"{head_name(backbone)}.bias": heads.bias[-1]}
    trained = Trained(
        as_on_disk(backbone) | head,
        best_top1=summary["mean_iou"],
        seen=seen,
        temperature=1.0,
        is_deep_only=not run.data.survey.has_8_bits,
        legend=asdict(replace(legend, lines=list(masks.lines))),
    )
    with closing(run):
        run.open()
        run.state.step = run.state.closed_step = 1
        run.state.results = summary
        run.log_metrics("validation", {name: summary[name] for name in ("mean_iou", "pixel_accuracy")})
        dist.from_rank_zero(lambda: _draw(run, probe, outcomes, heads, fold_of), "to draw the masks")
        if dist.rank() == 0:
            outcomes.write(run.folder)
        dist.from_rank_zero(lambda: run.save(trained, [files.PROBE_EPOCH, files.BEST], []), "to save")
        run.write_summary(summary)
    dist.rank_zero_info(describe_in_full(Result.of(summary)))
    return summary | {"folder": str(run.folder)}


def rescore_masks(
    probe: Weights, head: Head, data: Data, settings: Settings[LinclsOptions], custom: nn.Module | None
) -> dict[str, Any]:
    check_pairs(data.samples)
    for name in MASK_FLAGS:
        its = convert(specs_of(LinclsOptions)[name], probe.trained_with[name])
        if settings.origins[name] == Origin.TYPED and getattr(settings.options, name) != its:
            raise UsageError(f"{probe.path} was fitted with another {flag(name)}: leave it out, or fit a new probe")
    segmenter = Segmenter(probe, settings.spec, custom)
    describe_data(data, settings)
    if settings.options.dry_run:
        return {}
    samples, _ = _divided(data, settings, head.seen or NOTHING, WithoutValidation.ALL)
    masks, skipped = Masks.of(samples, data.decoder(settings)), Skipped(samples.source, settings.options.max_skipped)
    if masks.lines and segmenter.legend.lines and list(masks.lines) != list(segmenter.legend.lines):
        raise UsageError(f"classes.txt differs from {probe.path}'s, which has {few(segmenter.legend.lines, 12)}")
    dist.from_rank_zero(lambda: masks.survey(samples.scoring)[1], "to read the masks")
    patches = PatchProbe(segmenter.tiler(masks.decoder, settings.options.precision), masks, segmenter.legend, skipped)
    return _figures(patches.score(samples.scoring, Heads(head.weight[None], head.bias[None])), patches)


def _divided(
    data: Data, settings: Settings[LinclsOptions], seen: Seen, otherwise: WithoutValidation
) -> tuple[Samples, Seen]:
    check_recorded(seen, is_assumed=settings.options.unseen)
    limit = settings.options.max_skipped
    divided, seen = divide(as_labelled(data.samples), data.decoder(settings), seen, otherwise, max_skipped=limit)
    check_score(divided, otherwise)
    return data.samples.with_columns(**{name: divided.table[name] for name in ("role", "unit", "leaks")}), seen


def _finished(run: Run, request: Request) -> dict[str, Any]:
    """It is saved only once, with its summary."""
    summary = run.state.results
    now = Masks.of(list_samples(run.options, request.own_samples), run.data.decoder(run.settings))
    if not run.is_in_place or now.digest() != summary.get("masks"):
        raise UsageError(
            f"{run.resumed and run.resumed.path} is a finished probe, of other masks or classes than these or in "
            "another folder: to fit one anew, give --pretrained and a new --output-dir"
        )
    stored = dist.from_rank_zero(lambda: run_folder.read_summary(run.folder), "to read the summary")
    run.write_summary(summary := stored if stored.get("finished") else summary)
    dist.rank_zero_info(f"this run is finished\n{describe_in_full(Result.of(summary))}")
    return summary | {"folder": str(run.folder)}


def _figures(outcomes: Outcomes, probe: PatchProbe) -> dict[str, Any]:
    assert outcomes.pixels is not None
    names, samples = list(probe.legend.names), probe.masks.samples
    left_out = samples.leaks[samples.in_role(Role.SCORES) if len(samples.scoring) else samples.teaching].sum()
    counts = {"val_images": len(outcomes.indices), "copies_left_out": int(left_out), "classes": len(names)}
    return (
        scores.of_masks(outcomes.pixels, outcomes.sets, names) | counts | {"class_names": names, "solver": "logistic"}
    )


def _draw(run: Run, probe: PatchProbe, outcomes: Outcomes, heads: Heads, fold_of: np.ndarray) -> None:
    assert outcomes.pixels is not None
    each = np.nan_to_num([scores.mean_iou(counts) for counts in outcomes.pixels], nan=100)
    ranked = {each.argsort(kind="stable")[round(share * (len(each) - 1))]: word for word, share in _SHOWN.items()}
    rows = []
    for row, word in ranked.items():
        image = int(outcomes.indices[row])
        pixels = probe.tiler.decoder.load(run.samples.source, image)
        guess = probe.tiler.classify(pixels, heads.weight[fold_of[image]], heads.bias[fold_of[image]])
        caption = f"{word}, {each[row]:.1f}: {run.samples.source.name(image)}"
        rows.append((caption, pixels, probe.legend.classes(probe.masks[image]), guess))
    run.log_picture("masks/predictions", mask_sheet(rows, probe.legend.names, probe.tiler.decoder))
