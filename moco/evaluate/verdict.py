"""Did it work? A run's answer in a few sentences, from its summary and its logged metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# The first metric that was logged twice tells: its words, and the points that count as a gain.
_SIGNS = {"knn_top1": ("kNN accuracy", 2), "matching_top1": ("Without labels: views matched", 5)}


class Verdict(NamedTuple):
    mood: str  # "good", "bad" or ""
    lines: list[str]


def judge(summary: Mapping[str, Any], rows: Sequence[Mapping[str, float]]) -> Verdict:
    lines = [f"{text[0].upper()}{text[1:]}." for text in summary.get("warnings", {}).values()]
    mood, step = "bad" if lines else "", rows[-1]["step"] if rows else 0
    curves = {name: [row[name] for row in rows if name in row] for name in _SIGNS}
    if "top1_interval" in summary:
        low, high = summary["top1_interval"]
        lines.append(f"Linear probe: {summary['top1']:.1f}% (95% interval {low:.1f} to {high:.1f}).")
        lines.append(against_baselines(summary))
    elif sign := next((name for name, values in curves.items() if len(values) > 1), None):
        (words, least), (first, *_, last) = _SIGNS[sign], curves[sign]
        opening = "" if lines else "No clear gain. "
        if not lines and last - first >= least:
            mood, opening = "good", "It worked. " if summary.get("finished") else "It is learning. "
        lines.insert(0, f"{opening}{words} went from {first:.1f}% to {last:.1f}%.")
    if not (summary.get("finished") and summary["step"] >= step):
        lines.append(f"The run is not finished: its log ends at step {step:,}.")
    if summary.get("skipped"):
        lines.append(f"{summary['skipped']:,} unreadable images were skipped, such as {summary['skipped_files'][0]}.")
    return Verdict(mood, lines or ["The run finished without checks: --knn-freq was 0."])


def against_baselines(summary: Mapping[str, Any]) -> str:
    if "baselines" not in summary:
        return "To see if it was worth it, add --baselines random."
    name, best = max(summary["baselines"].items(), key=lambda item: item[1]["top1"])
    gain, (low, high) = summary["top1"] - best["top1"], summary["top1_interval"]
    if low <= best["top1"] <= high:
        return f"No clear difference from {name}: {gain:+.1f} points is within the 95% interval."
    if gain > 0:
        return f"Pretraining was worth it: {gain:.1f} points above {name}."
    return f"{name} is better, by {-gain:.1f} points."
