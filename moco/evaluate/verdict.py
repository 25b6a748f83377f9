"""Did it work? A run's answer in a few sentences, from its result and its logged metrics."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moco.evaluate.result import KNN, MEAN_AP, MEAN_IOU, Baseline, Result
from moco.samples.layouts.draft import few

START, START_AT_ITS_SIZE, TEACHER = "the starting weights", "the starting weights at their native size", "the teacher"
KEPT_START = "the start"
_WITHOUT_LABELS = (
    "Without labels, there is no telling whether this beats the weights that it began with or learned from. "
    "To choose the images that are most worth a label: moco select {} DATA -n 40"
)
_NO_ESTIMATE = "These images were chosen, so that is no estimate: moco select --random draws a set to score on."
_MATCHING_GAIN = 5  # points
_MUCH_SLOWER = 1.5


class Verdict(NamedTuple):
    mood: str  # "good", "bad" or ""
    lines: list[str]


def judge(result: Result, rows: Sequence[Mapping[str, float]], folder: object) -> Verdict:
    facts = result.figures
    warnings = [f"{text[0].upper()}{text[1:]}." for text in facts.get("warnings", {}).values()]
    if result.metric != KNN:
        mood, lines = "", _of_a_probe(result)
    elif result.baselines is not None:
        mood, lines = against_start(result, folder)
    else:
        mood, lines = _by_the_curves(rows, is_healthy=not warnings, is_finished=bool(facts.get("finished")))
    lines += warnings

    step = rows[-1]["step"] if rows else 0
    if not (facts.get("finished") and facts["step"] >= step):
        lines.append(f"The run is not finished: its log ends at step {step:,}.")
    if result.left_out:
        lines.append(
            f"{result.left_out:,} images were left out of the score, as copies of training images or of their groups."
        )
    if facts.get("skipped"):
        lines.append(f"{facts['skipped']:,} unreadable images were skipped, such as {facts['skipped_files'][0]}.")
    return Verdict("bad" if warnings else mood, lines or ["The run finished without checks: --knn-freq was 0."])


def against_start(result: Result, folder: object) -> Verdict:
    """Of pretraining from weights. Then the best choice of all, if that is not this run."""
    mood, lines = "", [result.figures["outcome"]] if "outcome" in result.figures else []
    if not result.baselines:
        advice = [] if result.figures.get("kept") == KEPT_START else [_WITHOUT_LABELS.format(shlex.quote(str(folder)))]
        return Verdict("", lines + advice)
    for baseline in result.baselines:
        low, high = _interval(baseline, result)
        opening = "Better than" if low > 0 else "Worse than" if high < 0 else "No clear difference from"
        line = (
            f"{opening} {baseline.name} ({baseline.figures['size']} px): {baseline.gain:+.1f} points of "
            f"{result.figures.get('measure', 'kNN accuracy')}, 95% interval {low:+.1f} to {high:+.1f}."
        )
        if baseline.name == START:
            mood = "good" if low > 0 else "bad" if high < 0 else ""
        costs = (its["ms_an_image"] for its in (baseline.figures, result.figures))
        line += " An image takes {:.3g} ms with that, and {:.3g} with this run.".format(*costs)
        lines.append(line)

    if better := [baseline for baseline in result.baselines if _interval(baseline, result)[1] < 0]:
        best = min(better, key=lambda baseline: baseline.gain)
        use = f"moco embed {shlex.quote(best.figures['weights'])} DATA --image-size {best.figures['size']}"
        speed_may_matter = _cost(best, result) > _MUCH_SLOWER and mood != "bad"
        lines.append(f"{'Unless speed matters, use' if speed_may_matter else 'Use'} {best.name} instead: {use}")
        mood = "" if speed_may_matter else "bad"
    elif mood == "good":
        lines.append(f"It was worth it. Use it: moco embed {shlex.quote(str(folder))} DATA")
    return Verdict(mood, lines)


def against_guessing(result: Result) -> str:
    """Where one class is most of the images, a high top-1 may mean nothing."""
    if result.interval is None or result.guessing is None or result.interval[0] > result.guessing:
        return ""
    return f"That is not clearly better than always answering the largest class, which scores {result.guessing:.1f}%."


def against_baselines(result: Result) -> str:
    """Of a probe."""
    if not result.baselines:
        return "To see if it was worth it, add --baselines random."
    best = max(result.baselines, key=lambda baseline: baseline.value)
    low, high = _interval(best, result)
    if low <= 0 <= high:
        return f"No clear difference from {best.name}: {best.gain:+.1f} points, 95% interval {low:+.1f} to {high:+.1f}."
    if best.gain > 0:
        return f"Pretraining was worth it: {best.gain:.1f} points above {best.name}."
    return f"{best.name} is better, by {-best.gain:.1f} points."


def describe(metrics: Mapping[str, Any]) -> str:
    names = {"top1": "top-1", "top5": "top-5", KNN: "kNN", MEAN_AP: "mean average precision", "auc": "AUC"}
    return "  ".join(f"{label} {metrics[name]:.2f}" for name, label in names.items() if metrics.get(name) is not None)


def describe_in_full(result: Result) -> str:
    """Of a probe."""
    figures = result.figures
    where = f"on {result.images:,} images" + (f", in {figures['folds']} folds" if figures.get("folds") else "")
    copies = (
        "" if result.value_with_left_out is None else f"; {result.value_with_left_out:.2f} if those left out counted"
    )
    if result.is_on_chosen_images:
        return f"{where}: {describe(figures)}. {_NO_ESTIMATE}"
    if result.interval is None:
        return f"{where}: {describe(figures)}, over {len(figures['per_tag']):,} tags{copies}"
    low, high = result.interval
    if result.metric == MEAN_IOU:
        classes = few((f"{name} {row['iou']:.1f}" for name, row in figures["per_class_iou"].items()), 30)
        return f"IoU by class: {classes}\n{where}: mean IoU {result.value:.2f} (95% interval {low:.1f} to {high:.1f})"
    line = (
        f"{where}: top-1 {result.value:.2f} (95% interval {low:.1f} to {high:.1f}), "
        f"balanced {figures['balanced_top1']:.2f}{copies}{_with_fewer_labels(figures)}"
    )
    return "\n".join(filter(None, [line, against_guessing(result)]))


def _with_fewer_labels(figures: Mapping[str, Any]) -> str:
    if (curve := figures.get("top1_by_labels_a_class")) is None:
        shares = figures.get("few_label_top1", {})
        return "".join(f"; {top1:.1f} with {share} of the labels" for share, top1 in shares.items())
    points = ", ".join(f"{count}: {top1:.1f}" for count, top1 in curve.items())
    return f"; by labels a class, {points}" if points else ""


def _of_a_probe(result: Result) -> list[str]:
    if result.is_on_chosen_images:
        return [f"Linear probe: {result.value:.1f}%. {_NO_ESTIMATE}", against_baselines(result)]
    if result.interval is None:
        score = f"mean average precision {result.value:.1f}%, AUC {result.figures['auc']:.1f}%"
    else:
        score = f"{result.value:.1f}% (95% interval {result.interval[0]:.1f} to {result.interval[1]:.1f})"
        score = f"mean IoU {score}" if result.metric == MEAN_IOU else score
    return [line for line in (f"Linear probe: {score}.", against_guessing(result), against_baselines(result)) if line]


def _by_the_curves(rows: Sequence[Mapping[str, float]], *, is_healthy: bool, is_finished: bool) -> Verdict:
    knn = [row for row in rows if KNN in row]
    matching = [row["matching_top1"] for row in rows if "matching_top1" in row]
    if len(knn) > 1:
        change = f"kNN accuracy went from {knn[0][KNN]:.1f}% to {knn[-1][KNN]:.1f}%"
        if "knn_gain_low" not in knn[-1]:
            return Verdict("", [f"{change}."])
        change += "; the gain's 95% interval is {knn_gain_low:+.1f} to {knn_gain_high:+.1f}.".format(**knn[-1])
        has_gained = knn[-1]["knn_gain_low"] > 0
    elif len(matching) > 1:
        change = f"Without labels: views matched went from {matching[0]:.1f}% to {matching[-1]:.1f}%."
        has_gained = matching[-1] - matching[0] >= _MATCHING_GAIN
    else:
        return Verdict("", [])
    if not is_healthy:
        return Verdict("", [change])
    if not has_gained:
        return Verdict("", [f"No clear gain. {change}"])
    return Verdict("good", [f"{'It worked' if is_finished else 'It is learning'}. {change}"])


def _interval(baseline: Baseline, result: Result) -> Sequence[float]:
    """Of our gain. Without each image's outcomes, our own interval stands in."""
    return baseline.gain_interval or [end - baseline.value for end in result.interval or (0, 100)]


def _cost(baseline: Baseline, result: Result) -> float:
    return float(baseline.figures["ms_an_image"] / result.figures["ms_an_image"])
