"""Whether pretraining is going well, told without labels. docs/results.md says how the thresholds were set."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import console, dist, hardware
from moco.evaluate.features import evaluating
from moco.images.feed import Batch
from moco.methods.method import Method
from moco.models.backbones import statistics_kept
from moco.models.heads import get_head, without_head

MIN_STEPS = 100  # before this, running statistics and the key encoder have not settled, and nothing is judged
COLLAPSED_RANK_SHARE = 0.25  # of the effective rank at the start
COLLAPSED_SPREAD = 0.05
CHEATING_GAP = 7.0  # points
LEAST_GAIN = 2.0  # points of matching accuracy
SETTLING_GAIN = 5.0  # the same, with running statistics
KNN_DROP = 3.0  # points


def effective_rank(features: Tensor) -> float:
    """How many directions the features really use: the exponential of the entropy of their singular values."""
    values = torch.linalg.svdvals((features - features.mean(0)).cpu())
    return float(torch.special.entr(values / values.sum().clamp(min=1e-30)).sum().exp())


def measure(method: Method, batches: Sequence[Batch], precision: str) -> dict[str, float]:
    """From two views of a few batches, through the trained encoder. The method is left as it was."""
    encoder = method.encoder
    with evaluating(encoder):
        features = _encode_pairs(method, without_head(encoder), batches, precision)
        with torch.no_grad():
            first, second = (F.normalize(get_head(encoder)(view), dim=1) for view in features)
    if not (features[0].isfinite().all() and first.isfinite().all()):
        return {}
    images = torch.from_numpy(np.concatenate([np.concatenate(dist.all_gather_objects(b.indices)) for b in batches]))
    different = (images[:, None] != images).to(first.device)
    batch_of = torch.arange(len(batches), device=first.device).repeat_interleave(len(first) // len(batches))
    # Like the queue's, rivals come from other batches. A network that reads batch statistics rules them out at once.
    rivals = different & (batch_of[:, None] != batch_of)
    positive = (first * second).sum(1).mean()
    metrics = {
        "effective_rank": effective_rank(features[0]),
        "spread": float(first.var(0, correction=0).sum().sqrt()),
        "alignment": float(2 - 2 * positive),
        "uniformity": float((4 * (first @ first.T - 1))[different].exp().mean().log()),
        "positive_similarity": float(positive),
        "negative_similarity": float((first @ second.T)[different].mean()),
        "matching_top1": _matching_top1(first, second, rivals),
    }
    with statistics_kept(encoder):
        outputs = _encode_pairs(method, encoder, batches, precision)
    with_batch_statistics = _matching_top1(F.normalize(outputs[0], dim=1), F.normalize(outputs[1], dim=1), rivals)
    return metrics | {"batch_norm_gap": with_batch_statistics - metrics["matching_top1"]}


@torch.no_grad()
def _encode_pairs(method: Method, network: nn.Module, batches: Sequence[Batch], precision: str) -> list[Tensor]:
    """The outputs for all first views and for all second views, in one order."""
    plans = method.paired_plans(method.options)
    outputs: list[list[Tensor]] = [[], []]
    with console.Progress("health", len(batches), unit="batch", visible=dist.rank() == 0) as progress:
        for batch in batches:
            for number, view in enumerate(batch.views):
                dist.check_for_stop()
                with hardware.autocast(view.device, precision):
                    output = dist.all_gather(method.encode(network, view).float())
                if plans[number].shuffled and batch.shuffle is not None:
                    output = output[batch.shuffle.argsort()]
                outputs[number].append(output)
            progress.advance()
    return [torch.cat(parts) for parts in outputs]


def _matching_top1(first: Tensor, second: Tensor, rivals: Tensor) -> float:
    similarities = first @ second.T
    return 100 * float((similarities.diagonal() > similarities.masked_fill(~rivals, -2).amax(1)).float().mean())


def describe(metrics: Mapping[str, float]) -> str:
    if "spread" not in metrics:
        return "the features are not finite"
    return "views matched {matching_top1:.1f}%  effective rank {effective_rank:.0f}  spread {spread:.2f}".format(
        **metrics
    )


def diagnose(
    start: Mapping[str, float], now: Mapping[str, float], step: int, share_done: float, *, images: int, shuffles: bool
) -> dict[str, str]:
    """What is wrong now, by name, each in plain words with what to try."""
    if step < MIN_STEPS or "spread" not in now or "spread" not in start:
        return {}
    found = {}
    # With batch statistics, since the running ones settle, and seem to learn, even where no weight moves.
    before, after = (metrics["matching_top1"] + metrics["batch_norm_gap"] for metrics in (start, now))
    narrow = now["effective_rank"] < COLLAPSED_RANK_SHARE * start["effective_rank"]
    if narrow or now["spread"] < min(COLLAPSED_SPREAD, start["spread"] / 2):
        found["collapse"] = (
            f"the features are collapsing: they use {now['effective_rank']:.0f} directions "
            f"({start['effective_rank']:.0f} "
            f"at the start), with a spread of {now['spread']:.2f}. Try a lower --lr or --weight-decay, or a "
            "higher --moco-m"
        )
    if shuffles and now["batch_norm_gap"] > max(CHEATING_GAP, 110 / images**0.5):  # more, where few images are noisy
        found["cheating"] = (
            f"the network is cheating through BatchNorm: it matches views {now['batch_norm_gap']:.0f} points better "
            "with batch statistics than without. Use more --bn-groups, or a larger --batch-size"
        )
    stalled = after < min(90, before + LEAST_GAIN) and now["matching_top1"] < start["matching_top1"] + SETTLING_GAIN
    if not found and share_done >= 0.25 and stalled:
        found["no learning"] = (
            f"nothing is being learned: {after:.1f}% of views are matched, against "
            f"{before:.1f}% at the start. Try a higher --lr, a lower --moco-m, or --config auto"
        )
    if share_done >= 0.25 and now.get("knn_top1", 0) < start.get("knn_top1", 0) - KNN_DROP:
        found["worse than the start"] = (
            f"the features are worse than at the start: kNN fell from {start['knn_top1']:.1f} to "
            f"{now['knn_top1']:.1f}. "
            "From pretrained weights, try a tenth of the --lr or use them as they are; else try milder views"
        )
    return found
