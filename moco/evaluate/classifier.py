"""A trained probe as a whole: from images to calibrated probabilities and, if it has one, to its unfamiliarity."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import dist
from common.errors import UsageError
from moco.checkpoints.migration.encoders import was_misread
from moco.checkpoints.weights import Head, Weights, load_exactly
from moco.config.spec import EncoderSpec
from moco.evaluate.familiar import Unfamiliarity
from moco.evaluate.scores import probabilities
from moco.models.backbones import build
from moco.models.heads import get_head, without_head


def trained_network(probe: Weights, head: Head, spec: EncoderSpec, custom: nn.Module | None) -> nn.Module:
    """With its calibrated head, in eval mode, on the CPU."""
    if probe.trained_on and was_misread(probe.trained_on, spec):
        raise UsageError(
            f"{probe.path} was fitted by a release that misread this backbone's features: fit it again with moco "
            f"lincls --pretrained {probe.path} and a new --output-dir"
        )
    with torch.random.fork_rng(devices=[]):
        network = build(spec, len(head.bias), custom, is_drawn=False)
    probe.load_into(network, spec)
    temperature = head.temperature or 1
    tensors = {"weight": head.weight / temperature, "bias": head.bias / temperature}
    load_exactly(get_head(network), tensors, probe.path, "this backbone", holds=probe.spec.arch)
    return network.eval()


class Classifier(nn.Module):
    def __init__(self, probe: Weights | None, spec: EncoderSpec, custom: nn.Module | None) -> None:
        super().__init__()
        if probe is None or probe.head is None:
            raise UsageError(
                f"there is no classifier in {probe.path if probe else 'random weights'}: name a probe's folder, "
                "which moco lincls --cache-features makes"
            )
        self.network = trained_network(probe, probe.head, spec, custom)
        self.backbone = without_head(self.network)
        self.unfamiliarity = Unfamiliarity(probe.head.familiar) if probe.head.familiar else None
        self.outputs = ["probabilities", "unfamiliarity"][: 1 + bool(self.unfamiliarity)]
        self.has_tags = probe.head.has_tags
        self.names = probe.head.classes or [str(number) for number in range(len(probe.head.bias))]
        if probe.head.temperature is None:
            dist.rank_zero_warn(f"{probe.path} was not calibrated, so its confidences may be far too high")
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self._answers(self.backbone(images).float())

    @torch.no_grad()
    def of_features(self, pooled: Tensor) -> tuple[Tensor, ...]:
        """The same from its backbone's output, on the CPU. In float64, so that no digit depends on the batch."""
        return self._answers(pooled.cpu().double())

    def _answers(self, pooled: Tensor) -> tuple[Tensor, ...]:
        head = get_head(self.network)
        logits = F.linear(pooled, head.weight.to(pooled), head.bias.to(pooled))
        answers = (probabilities(logits, tags=self.has_tags),)
        return answers if self.unfamiliarity is None else (*answers, self.unfamiliarity(pooled))
