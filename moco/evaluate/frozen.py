"""A backbone that no longer changes, as every command runs it: by shortcuts, and once for each image."""

import copy
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from common import dist, torch_private
from common.log import log_row
from moco.checkpoints.libraries import digest_of
from moco.config.options import InputOptions
from moco.config.spec import CUSTOM
from moco.evaluate.cache import FeatureCache
from moco.images.feed import Feed
from moco.models.backbones import place
from moco.models.heads import get_head, without_head
from moco.models.metric import Metric
from moco.models.shortcuts import with_shortcuts
from moco.samples.table import Samples


class Frozen(nn.Module):
    """For the images of this feed. A user's own backbone is not cached, since its code may change."""

    def __init__(self, backbone: nn.Module, feed: Feed, samples: Samples, options: InputOptions) -> None:
        super().__init__()
        head = get_head(backbone)
        self.metric = head.to(dist.device()) if isinstance(head, Metric) else None  # it comes after the cache
        backbone = without_head(backbone)
        self.is_kept = feed.spec.arch != CUSTOM and options.keep_features > 0
        self._cache = None
        if self.is_kept and dist.rank() == 0:
            made_by = (
                digest_of(backbone.state_dict().values()),
                replace(feed.spec, revision=None),
                feed.store.decoder,
                (feed.precision, feed.canvas.device.type, options.decode, options.fast_path),
            )
            self._cache = FeatureCache(samples, made_by, options.keep_features * 2**20)
        place(backbone, feed.precision)
        self.backbone = backbone
        self._precision = feed.precision
        self._seeks_shortcuts = options.fast_path  # on the first images, as the cache may have them all

    def forward(self, images: Tensor) -> Tensor:
        if self._seeks_shortcuts:
            self._seeks_shortcuts = False
            self.backbone, taken = with_shortcuts(self.backbone, images)
            place(self.backbone, self._precision)
            if taken:
                log_row("shortcuts", ", ".join(taken))
        return self.backbone(images)

    def uncached(self) -> "Frozen":
        """For images of other data."""
        twin = copy.copy(self)
        twin.is_kept = False
        return twin

    def without_metric(self) -> nn.Module:
        return torch_private.with_child(self, "metric", None)

    def look_up(self, indices: NDArray[np.int64]) -> tuple[Tensor, NDArray[np.int64]]:
        """The features that the cache has, and their images. All ranks must call this together."""
        nothing = torch.empty(0), indices[:0]
        return dist.from_rank_zero(lambda: self._cache.get(indices) if self._cache else nothing, "to read the cache")

    def keep(self, values: Tensor, indices: NDArray[np.int64]) -> None:
        if self._cache:
            self._cache.put(values, indices)

    def flush(self) -> None:
        if self._cache:
            self._cache.flush()
