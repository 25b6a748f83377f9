"""Did it work? A run's answer in a few sentences, from its summary and its logged metrics."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moco.evaluate.scores import headline

START, START_AT_ITS_SIZE, TEACHER = "its start", "its start at that one's own size", "the teacher"
_WITHOUT_LABELS = (
    "Without labels, there is no telling whether this beats the weights that it began with or learned from. Sort 10 "
    "images a class into train/CLASS/, and 100 in all into val/CLASS/: that shows differences of about 10 points."
)
# The first metric that was logged twice tells: its words, and the points that count as a gain.
_SIGNS = {"knn_top1": ("kNN accuracy", 2), "matching_top1": ("Without labels: views matched", 5)}


class Verdict(NamedTuple):
    mood: str  # "good", "bad" or ""
    lines: list[str]


def judge(summary: Mapping[str, Any], rows: Sequence[Mapping[str, float]], folder: object) -> Verdict:
    lines = [f"{text[0].upper()}{text[1:]}." for text in summary.get("warnings", {}).values()]
    mood, step = "bad" if lines else "", rows[-1]["step"] if rows else 0
    curves = {name: [row[name] for row in rows if name in row] for name in _SIGNS}
    if "comparison" in summary:
        verdict = against_rivals(summary["comparison"], folder)
        mood, lines = "bad" if lines else verdict.mood, verdict.lines + lines
    elif "top1_interval" in summary:
        low, high = summary["top1_interval"]
        lines.append(f"Linear probe: {summary['top1']:.1f}% (95% interval {low:.1f} to {high:.1f}).")
        lines += filter(None, [against_guessing(summary)])
        lines.append(against_baselines(summary))
    elif "per_tag" in summary:
        lines.append(f"Linear probe: mean average precision {summary['mean_ap']:.1f}%, AUC {summary['auc']:.1f}%.")
        lines.append(against_baselines(summary))
    elif sign := next((name for name, values in curves.items() if len(values) > 1), None):
        (words, least), (first, *_, last) = _SIGNS[sign], curves[sign]
        opening = "" if lines else "No clear gain. "
        if not lines and last - first >= least:
            mood, opening = "good", "It worked. " if summary.get("finished") else "It is learning. "
        lines.insert(0, f"{opening}{words} went from {first:.1f}% to {last:.1f}%.")
    if not (summary.get("finished") and summary["step"] >= step):
        lines.append(f"The run is not finished: its log ends at step {step:,}.")
    if summary.get("copies_left_out"):
        lines.append(f"{summary['copies_left_out']:,} images were left out of the score, as copies of training images.")
    if summary.get("skipped"):
        lines.append(f"{summary['skipped']:,} unreadable images were skipped, such as {summary['skipped_files'][0]}.")
    return Verdict(mood, lines or ["The run finished without checks: --knn-freq was 0."])


def against_rivals(comparison: Mapping[str, Any], folder: object) -> Verdict:
    """Against the start at the run's size first. Then the best choice of all, if that is not this run."""
    if not comparison:
        return Verdict("", [_WITHOUT_LABELS])
    mood, lines = "", []
    for rival in comparison["rivals"]:
        (low, high), name = rival["gain_interval"], f"{rival['name']} ({rival['size']} px)"
        points = f"{rival['gain']:+.1f} points of kNN accuracy, 95% interval {low:+.1f} to {high:+.1f}"
        cost = f"{rival['ms_an_image'] / comparison['ms_an_image']:.1f} times this run's time an image"
        opening = "Better than" if low > 0 else "Worse than" if high < 0 else "No clear difference from"
        lines.append(f"{opening} {name}: {points}." + ("" if rival["name"] == START else f" That takes {cost}."))
        if rival["name"] == START:
            mood = "good" if low > 0 else "bad" if high < 0 else ""
    if better := [rival for rival in comparison["rivals"] if rival["gain_interval"][1] < 0]:
        best = min(better, key=lambda rival: rival["gain"])
        use = f"moco embed {shlex.quote(best['weights'])} DATA --image-size {best['size']}"
        speed = best["ms_an_image"] > 1.5 * comparison["ms_an_image"] and mood != "bad"
        lines.append(f"{'Unless speed matters, use' if speed else 'Use'} {best['name']} instead: {use}")
        mood = "" if speed else "bad"
    elif mood == "good":
        lines.append(f"It was worth it. Use it: moco embed {shlex.quote(str(folder))} DATA")
    return Verdict(mood, lines)


def against_guessing(summary: Mapping[str, Any]) -> str:
    """Where one class is most of the images, a high top-1 may mean nothing."""
    if summary["top1_interval"][0] > (share := summary.get("largest_class_share", -1)):
        return ""
    return f"That is not clearly better than always answering the largest class, which scores {share:.1f}%."


def against_baselines(summary: Mapping[str, Any]) -> str:
    if "baselines" not in summary:
        return "To see if it was worth it, add --baselines random."
    key = headline(summary)
    name, best = max(summary["baselines"].items(), key=lambda item: item[1][key])
    gain = summary[key] - best[key]
    low, high = best.get("gain_interval") or [end - best[key] for end in summary["top1_interval"]]
    if low <= 0 <= high:
        return f"No clear difference from {name}: {gain:+.1f} points, 95% interval {low:+.1f} to {high:+.1f}."
    if gain > 0:
        return f"Pretraining was worth it: {gain:.1f} points above {name}."
    return f"{name} is better, by {-gain:.1f} points."
