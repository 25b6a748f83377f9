"""The solved probe as a run: one pass for the features, then the solver, and one save."""

import time
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn

from common import dist, run_folder
from common.log import log_row
from common.seeded import sample
from moco.checkpoints import files
from moco.checkpoints.format import Tensors, Trained
from moco.checkpoints.names_on_disk import as_on_disk
from moco.config.lincls import LinclsOptions
from moco.engine.run import Run
from moco.evaluate import familiar, scores, solver
from moco.evaluate.features import Extractor, Features
from moco.evaluate.frozen import Frozen
from moco.evaluate.knn import count_hits
from moco.evaluate.result import Result
from moco.evaluate.verdict import describe, describe_in_full
from moco.lincls.heads import FEW_LABELS
from moco.lincls.outcome import Predictions, with_copies, write_outcome
from moco.models.backbones import place
from moco.models.heads import get_head, without_head
from moco.models.metric import Metric
from moco.samples.draws import assign_folds
from moco.samples.hashing import hash_images
from moco.samples.seen import Seen
from moco.samples.split import strata
from moco.samples.table import Role, Samples
from moco.samples.unlabelled import originals, unlabelled

_LOGGED = ("top1", "top5", "knn_top1", "mean_ap", "auc", "val_loss")


def solve_probe(
    run: Run, network: nn.Module, metric: Metric | None, seen: Seen, extractor: Extractor
) -> dict[str, Any]:
    options: LinclsOptions = run.options
    samples = run.samples
    how = (
        "the validation images score it" if len(samples.scoring) else f"{options.folds}-fold cross-validation scores it"
    )
    log_row("probe", f"{options.arch}, frozen; {get_head(network).in_features} features; logistic regression; {how}")
    log_row("run folder", str(run.folder))
    if options.dry_run:
        dist.rank_zero_info("dry run: nothing was trained or written")
        return {}
    stored = dist.from_rank_zero(lambda: run_folder.read_summary(run.folder), "to read the summary")
    if run.is_in_place and stored.get("finished"):
        dist.rank_zero_info(f"this run is finished\n{describe_in_full(Result.of(stored))}")
        return stored | {"folder": str(run.folder)}

    began, backbone = time.perf_counter(), Frozen(without_head(network), extractor.feed, samples, options)
    place(network, extractor.feed.precision)
    images = np.union1d(samples.teaching, samples.in_role(Role.SCORES))
    found = extractor.extract(backbone, np.union1d(images, _pool(run, images)), "features", compact=True)
    speed = len(found.indices) / (time.perf_counter() - began)
    extractor.skipped.check()

    def solve() -> tuple[dict[str, Any], Tensors | None]:
        results, predictions = _solve_and_score(run, network, metric and metric.to(dist.device()), found)
        write_outcome(run, extractor.feed.store, *predictions)
        return results, familiar.fit_to(found[~np.isin(found.indices, samples.in_role(Role.SCORES))], samples)

    with closing(run):
        run.open()
        run.state.step = run.state.closed_step = 1
        results, known = dist.from_rank_zero(solve, "to solve the probe")
        run.log_metrics("validation", {name: results[name] for name in _LOGGED if results.get(name) is not None})
        trained = Trained(
            as_on_disk(network),
            metric=metric if results["uses_metric"] else None,
            best_top1=results["best_top1"],
            seen=seen,
            temperature=1.0,
            has_tags=samples.tags is not None,
            is_deep_only=not run.data.survey.has_8_bits,
            familiar=known,
        )
        dist.from_rank_zero(lambda: run.save(trained, [files.PROBE_EPOCH, files.BEST], []), "to save")
        progress = {"step": 1, "epoch": 1, "finished": True, "restarts": run.state.restarts, "images_per_second": speed}
        skipped = {"skipped": len(run.state.skipped), "skipped_files": sorted(run.state.skipped.values())}
        run.write_summary(summary := progress | results | skipped)
    dist.rank_zero_info(f"{describe(summary)}  at strength {summary['strength']:.3g}")
    dist.rank_zero_info(describe_in_full(Result.of(summary)))
    return summary | {"folder": str(run.folder)}


def _pool(run: Run, labelled: NDArray[np.int64]) -> NDArray[np.int64]:
    """The unlabelled images to learn from. A copy adds nothing, and would be its twin's only neighbour."""
    samples, decoder = run.samples, run.data.decoder(run.settings)
    images = unlabelled(samples)[: run.options.unlabelled_images]
    if len(images) < len(samples.teaching):
        return images[:0]
    return originals(samples, decoder, images, hash_images(samples.source, decoder, labelled))[0]


def _pool_folds(samples: Samples, pool: Features, train: Features, folds: NDArray[np.int64]) -> NDArray[np.int64]:
    """An unlabelled image is held out with its group."""
    if samples.groups is None:
        return np.full(len(pool.indices), -1)
    fold_of = np.full(len(samples.group_names) + 1, -1)
    fold_of[samples.groups[train.indices]] = folds
    fold_of[-1] = -1  # for an image of no group
    return fold_of[samples.groups[pool.indices]]


def _say_what_was_chosen(setting: solver.Setting, *, has_metric: bool, pool: int) -> None:
    choices = [f"{'with' if setting.metric else 'without'} the weights' metric"] if has_metric else []
    if pool:
        choices.append(f"{'with' if setting.spreads else 'without'} help from {pool:,} unlabelled images")
    if choices:
        log_row("chosen", f"by cross-validation: {', and '.join(choices)}")


@torch.no_grad()
def _solve_and_score(
    run: Run, network: nn.Module, metric: Metric | None, found: Features
) -> tuple[dict[str, Any], list[Predictions]]:
    """Leaves the solution in the network's head. Of the predictions, the first are those that score."""
    options, samples, names = run.options, run.samples, run.samples.outputs
    train, val, copies = (
        found[np.isin(found.indices, part)] for part in (samples.teaching, samples.scoring, samples.left_out)
    )
    labels, by_folds = train.labels(samples), not len(samples.scoring)
    folds = assign_folds(train.indices, strata(samples), samples.units, options.folds)
    pool = found[~samples.has_label[found.indices] & (samples.tags is None)]
    features = torch.cat([train.pooled, pool.pooled]) if len(pool.indices) else train.pooled
    all_folds = np.append(folds, _pool_folds(samples, pool, train, folds))
    solution = solver.solve(features, labels, len(names), all_folds, every_fold=by_folds, metric=metric)
    setting = solution.setting
    _say_what_was_chosen(setting, has_metric=metric is not None, pool=len(pool.indices))
    get_head(network).weight.copy_(solution.weight)
    get_head(network).bias.copy_(solution.bias)

    def inputs(features: Features) -> Features:
        return Features(setting.inputs(features.pooled).float(), features.indices)

    def predict(features: Features) -> Predictions:
        logits = F.linear(inputs(features).pooled, solution.weight, solution.bias)
        return Predictions(features.indices, logits, features.labels(samples))

    out_of_fold = Predictions(train.indices[solution.rows], solution.out_of_fold, labels[solution.rows])
    if by_folds:
        is_fair = ~samples.leaks[train.indices]
        rows = np.flatnonzero(is_fair[solution.rows])
        predictions = [Predictions(out_of_fold.indices[rows], out_of_fold.logits[rows], out_of_fold.labels[rows])]
        tests = [(folds != fold, train[(folds == fold) & is_fair]) for fold in np.unique(folds[is_fair])]
    else:
        predictions, tests = [predict(val), out_of_fold], [(np.ones(len(folds), bool), val)]
    results: dict[str, Any] = {"top1": None, "top5": None, "knn_top1": None, "few_label_top1": {}}
    results |= predictions[0].metrics(names, samples)
    results |= with_copies(predictions[0], predict(copies) if len(copies.indices) else None)
    if samples.tags is None:
        results |= _with_fewer_labels(solution, samples, train, tests)
    if samples.tags is None and options.knn_images:
        banks = [
            train[np.isin(train.indices, sample(train.indices[may], options.knn_images, "kNN"))] for may, _ in tests
        ]
        hits = [
            count_hits(inputs(bank), inputs(test), samples, options.knn_k, options.knn_t)
            for bank, (_, test) in zip(banks, tests, strict=True)
        ]
        results["knn_top1"] = 100 * float(np.concatenate(hits).mean())
    results |= {
        "best_top1": results["top1"] or 0.0,
        "loss": scores.accuracies(out_of_fold.logits, out_of_fold.labels, 0)["val_loss"],
        "solver": options.solver,
        "folds": len(tests) if by_folds else None,
        "strength": setting.strength,
        "standardised": setting.standardised,
        "uses_metric": setting.metric is not None,
        "spread_over": len(pool.indices) if setting.spreads else 0,
        "held_out_error_by_strength": solution.errors,
        "lr": 0.0,
        "held_out_error_by_rate": {},
        "classes": len(names),
        "class_names": list(names),
    }
    return results, predictions


def _with_fewer_labels(
    solution: solver.Solution, samples: Samples, train: Features, tests: list[tuple[np.ndarray, Features]]
) -> dict[str, Any]:
    sizes = np.bincount(samples.labels[train.indices], minlength=len(samples.classes))
    points = solver.curve_points(samples.labels[train.indices].astype(np.int64), float(tests[0][0].mean()))
    counts = [np.full_like(sizes, point) for point in points]
    counts += [np.maximum(1, np.round(share * sizes)).astype(np.int64) for share in FEW_LABELS]
    scored = [(may, test.pooled, test.labels(samples)) for may, test in tests]
    top1 = solver.few_label_scores(solution, (train.pooled, train.labels(samples)), scored, counts)
    return {
        "top1_by_labels_a_class": dict(zip(map(str, points), top1, strict=False)),
        "few_label_top1": {f"{share:.0%}": value for share, value in zip(FEW_LABELS, top1[len(points) :], strict=True)},
    }
