"""For a ViT that is good already: momentum contrast on its last blocks alone, on small views.

Keys are the whole images. The frozen blocks' tokens can be stored, so a view arrives as pixels or as those tokens.
`pretrain/refining.py` plans such a run, stores the tokens, and ends it with a metric.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from common import dist
from common.errors import UsageError
from moco.config.resolve import Derived, Facts
from moco.config.spec import PAD, SQUASH, VIT_WIDTHS, EncoderSpec
from moco.images.views import Augmentation, ViewPlan
from moco.methods.losses import in_batch_contrast
from moco.methods.method import (
    Group,
    Inputs,
    Method,
    Metrics,
    NewEncoder,
    Progress,
    Schedule,
    augmentation,
    momentum_update,
)
from moco.methods.table import RefineOptions
from moco.models.halves import Halves, check_halves, last_blocks
from moco.models.heads import get_head, mlp, set_head, without_head
from moco.models.metric import Metric
from moco.models.shortcuts import sharing_tensors

_HIDDEN = 1024
_CPU_BATCH, _GPU_BATCH = 32, 256
_STORED_VIEWS = 4
_LAYER_DECAY = 0.9  # of the learning rate, from each block to the one before it


class Refine(Method):
    Options = RefineOptions
    encoder_name = "student"
    scales_lr = False
    has_stages = True

    def __init__(self, options: RefineOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        self.start = new_encoder(num_classes=1).requires_grad_(False).eval()  # for a run that gains nothing
        check_halves(without_head(self.start), options.blocks, EncoderSpec.of(vars(options)))
        width = get_head(self.start).in_features
        set_head(self.start, Metric(torch.eye(width), torch.zeros(width)))  # until it gets that of the weights
        self.student = self._with_own_top(self.start)
        set_head(self.student, mlp(width, _HIDDEN, options.moco_dim))
        self._top(self.student).requires_grad_()
        self.key_encoder = self._with_own_top(self.student).requires_grad_(False)

    def _top(self, network: nn.Module) -> nn.Module:
        """What learns."""
        return nn.ModuleList([*last_blocks(without_head(network), self.options.blocks), get_head(network)])

    def _with_own_top(self, network: nn.Module) -> nn.Module:
        top = self._top(network)
        return sharing_tensors(network, but={*chain(top.parameters(), top.buffers())})

    def halves(self, network: nn.Module, size: int) -> Halves:
        like = torch.empty(1, self.options.channels or 3, size, size, device=dist.device())
        return Halves(without_head(network), self.options.blocks, like, fast=self.options.fast_path)

    def before_training(self) -> None:
        super().before_training()
        self.query_halves = self.halves(self.student, self.options.view_size)
        self.key_halves = self.halves(self.key_encoder, self.options.view_size)

    def loss(self, inputs: Inputs) -> Metrics:
        view, whole = (x if x.ndim == 3 else self.query_halves.lower(x) for x in inputs.views)  # [N, tokens, width]
        full = next(self.parameters()).dtype
        momentum_update(self._top(self.key_encoder), self._top(self.student), inputs.schedules["momentum"])
        with torch.no_grad():
            k = get_head(self.key_encoder)(self.key_halves.upper(whole)).to(full)
        q = get_head(self.student)(self.query_halves.upper(view)).to(full)
        loss, top1 = in_batch_contrast(q, k, self.options.moco_t)
        return {"loss": loss, "contrastive_top1": top1}

    def parameter_groups(self) -> list[Group]:
        def block_lr(depth: int, progress: Progress) -> float:
            return self.backbone_lr(progress) * _LAYER_DECAY**depth

        *blocks, head = self._top(self.student).children()
        schedules: list[Schedule] = [*(partial(block_lr, depth) for depth in range(len(blocks))), self.head_lr]
        parts = zip([*reversed(blocks), head], schedules, strict=True)
        return [Group(list(part.parameters()), lr, self.options.weight_decay) for part, lr in parts]

    @classmethod
    def view_plans(cls, options: RefineOptions) -> list[ViewPlan]:
        query = replace(augmentation(options, hue=0.0), jitter=1.0, grey=0.0)
        return [ViewPlan(query, options.view_size), ViewPlan(Augmentation(crop_min=1, flip_x=0), options.view_size)]

    def describe(self) -> list[str]:
        return [f"its last {self.options.blocks} blocks learn, from views of {self.options.view_size} px"]

    @classmethod
    def derive(cls, options: RefineOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
        """All that --config auto would, since no recipe for random weights suits this method."""
        if not facts.weights_size:
            raise UsageError("--method refine needs trained weights: give --init-from, or --config adapt")
        on_cpu, size = facts.device == "cpu", fixed.get("image_size", facts.weights_size)
        patch = EncoderSpec.of(vars(options)).patch if options.arch in VIT_WIDTHS else 1
        share = max(2, min(_CPU_BATCH if on_cpu else _GPU_BATCH, facts.images // 4) // facts.devices)
        chosen = {
            "image_size": Derived(size, "features are taken at the weights' own size"),
            "view_size": Derived(facts.nearest_size(size // 2 + -(size // 2) % patch), "a quarter of the work"),
            "fit": Derived(SQUASH, "so that no part of an image is lost"),
            "centre_crop": Derived(1.0),
            "batch_size": Derived(share * facts.devices, f"steps count for more than their size on {facts.device}"),
            "stored_views": Derived(_STORED_VIEWS if on_cpu else 0, "they nearly halve a step" if on_cpu else ""),
            "crop_min": Derived(0.4, "mild views keep what the weights know of shape and colour"),
            "colour_strength": Derived(0.5, "likewise"),
        }
        usual = {"optimizer": "adamw", "lr": 1e-4, "weight_decay": 0.05, "cos": True, "blur": False, "moco_dim": 256}
        usual |= {"head_warmup": 20, "head_lr_scale": 20.0, "moco_m": 0.99, "moco_t": 0.2}
        chosen |= {name: Derived(value) for name, value in usual.items()}
        if fixed.get("fit", SQUASH) not in (PAD, SQUASH):
            del chosen["centre_crop"]
        return {name: choice for name, choice in chosen.items() if name not in fixed}

    @classmethod
    def check(cls, options: RefineOptions, images: int, devices: int) -> Iterator[str]:
        if options.micro_batches > 1:
            raise UsageError("--method refine takes no --micro-batches: lower --batch-size, --blocks or --view-size")
        return super().check(options, images, devices)

    @classmethod
    def cost_of_an_image(cls, options: RefineOptions) -> tuple[float, int]:
        return (options.view_size / options.image_size) ** 2 * min(1, options.blocks / 12), options.batch_size
