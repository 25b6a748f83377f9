"""MoCo v1 and v2 (arXiv 1911.05722, 2003.04297): a query is told from a queue of keys that a momentum encoder made."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import dist
from common.errors import UsageError
from common.log import log_row
from moco.config.groups import check_groups, default_groups
from moco.config.resolve import Derived, Facts
from moco.images.views import ViewPlan
from moco.kernels.choose import choose_contrast
from moco.kernels.contrast import LeanContrast, Pair
from moco.methods.losses import positive_top1
from moco.methods.method import (
    Choose,
    Inputs,
    Method,
    Metrics,
    NewEncoder,
    Progress,
    Situation,
    augmentation,
    momentum_update,
)
from moco.methods.table import QueueOptions
from moco.models import norm
from moco.models.heads import get_head, set_head


class Keys(NamedTuple):
    """One view's, for the global batch."""

    k: Tensor  # [global N, dim], unit rows
    images: Tensor | None  # [global N]: with --mask-own-keys, the image that each came from

    def take(self, rows: Tensor | slice) -> "Keys":
        return Keys(self.k[rows], None if self.images is None else self.images[rows])


class MoCoQueue(Method):
    """The attribute names are those of facebookresearch/moco's checkpoints."""

    Options: ClassVar[type[QueueOptions]] = QueueOptions
    encoder_name = "encoder_q"
    scales_lr = False
    zero_init_residual = False
    queue: Tensor  # [dim, K], unit columns, in a ring
    queue_ptr: Tensor
    queue_images: Tensor  # [K]: the image that each key came from

    def __init__(self, options: QueueOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        self.K = options.moco_k
        self.T = options.moco_t
        self.symmetric = options.symmetric
        self.is_classic = not options.soft_share and not options.extra_crops  # two views and a one-hot target
        self.is_lean = False  # whether the fast twin stands in for `contrast`
        self.encoder_q = new_encoder(num_classes=options.moco_dim)
        self.width = get_head(self.encoder_q).in_features
        if options.mlp:
            last = get_head(self.encoder_q)
            set_head(self.encoder_q, nn.Sequential(nn.Linear(self.width, self.width), nn.ReLU(), last))
        self.encoder_k = copy.deepcopy(self.encoder_q).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(options.moco_dim, self.K), dim=0))
        self.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.long))
        self.register_buffer("queue_images", torch.full((self.K,), -1), persistent=False)

    def loss(self, inputs: Inputs) -> Metrics:
        metrics = self.mean_over_pairs(inputs)
        if self.symmetric:  # the sum of both directions
            metrics["loss"] = 2 * metrics["loss"]
        return metrics

    def mean_over_pairs(self, inputs: Inputs) -> Metrics:
        """Algorithm 1 of the paper. Every pair meets the queue as it was before the step."""
        momentum_update(self.encoder_k, self.encoder_q, inputs.schedules["momentum"])
        pairs, new_keys = self.encode_views(inputs)
        if self.is_lean:
            results = self._lean_twin()(pairs, self.queue)
        else:
            queue = self.queue.clone()  # the backward pass needs it as it is now
            with torch.autocast(queue.device.type, enabled=False):  # 1 / T would magnify half precision's rounding
                results = [self.contrast(pair, queue) for pair in pairs]
        for keys in new_keys:
            self.enqueue(keys)
        losses, accuracies = zip(*results, strict=True)
        return {"loss": torch.stack(losses).mean(), "contrastive_top1": torch.stack(accuracies).mean()}

    def contrast(self, pair: Pair, queue: Tensor) -> tuple[Tensor, Tensor]:
        """InfoNCE, and the percentage of queries whose own key is the nearest. Every mode's loss is this one."""
        logits = self.logits(pair, queue)
        target = self.target(pair, queue)
        return F.cross_entropy(logits, target), positive_top1(logits)

    def logits(self, pair: Pair, queue: Tensor) -> Tensor:
        """[N, 1 + K]: cosines / T, with the positive in column 0."""
        q = F.normalize(pair.q, dim=1) / self.T  # [N, dim]; cheaper than dividing the logits
        l_pos = (q * pair.k).sum(1, keepdim=True)  # [N, 1]
        l_neg = pair.negatives(q, queue)  # [N, K]
        return torch.cat([l_pos, l_neg], 1)

    def target(self, pair: Pair, queue: Tensor) -> Tensor:
        """Column 0, as labels [N]. With --soft-share, probabilities [N, 1 + K], as in SCE (arXiv 2111.14585)."""
        share = self.options.soft_share
        if not share:
            return pair.k.new_zeros(len(pair.k), dtype=torch.long)
        similarities = pair.negatives(pair.k, queue) / self.options.key_t  # [N, K]
        target = share * F.pad(similarities, (1, 0)).softmax(1)  # a key's similarity to itself counts as 0
        target[:, 0] += 1 - share
        return target

    def encode_views(self, inputs: Inputs) -> tuple[list[Pair], list[Keys]]:
        """Each key with the queries of all other views, and the keys for the queue.

        The second view comes shuffled, so that a key and its query meet other BatchNorm groups.
        """
        im_q, im_k, *crops = inputs.views
        shuffle = inputs.shuffle
        images = None
        if self.options.mask_own_keys and inputs.images is not None:
            images = dist.all_gather(inputs.images)

        k = self.key(im_k)
        keys = Keys(k if shuffle is None else k[shuffle.argsort()], images)
        positives = [self._mine(keys)]
        new_keys = [keys]
        pairs = [Pair(self.query(im_q), *positives[0])]

        if self.symmetric:  # now the queries are the shuffled ones
            keys = Keys(self.key(im_q), images)
            shuffled = keys if shuffle is None else keys.take(shuffle)
            positives.append(self._mine(keys))
            new_keys.append(shuffled if self.is_classic else keys)  # either would do, but a resume needs the same
            pairs.append(Pair(self.query(im_k), *(positives[1] if shuffle is None else self._mine(shuffled))))

        for crop in crops:
            q = self.query(crop)
            pairs += [Pair(q, k, masked) for k, masked in positives]
        return pairs, new_keys

    def query(self, view: Tensor) -> Tensor:
        """[N, dim]"""
        return self.encode(self.encoder_q, view).to(self.queue.dtype)

    @torch.no_grad()
    def key(self, view: Tensor) -> Tensor:
        """[global N, dim], unit rows."""
        k = self.encode(self.encoder_k, view).to(self.queue.dtype)
        return dist.all_gather(F.normalize(k, dim=1))

    def _mine(self, keys: Keys) -> tuple[Tensor, Tensor | None]:
        """This rank's keys, and where the queue holds earlier keys of their images."""
        k, images = keys.take(dist.share(len(keys.k)))
        return k, None if images is None else images[:, None] == self.queue_images

    def enqueue(self, keys: Keys) -> None:
        """The queue may have any length. The pointer stays on the device, so that the host never waits for it."""
        k, images = keys
        newest = torch.arange(max(0, len(k) - self.K), len(k), device=k.device)
        slots = (self.queue_ptr + newest) % self.K
        self.queue.index_copy_(1, slots, k[-self.K :].T)
        if images is not None:
            self.queue_images.index_copy_(0, slots, images[-self.K :])
        self.queue_ptr.add_(len(k)).remainder_(self.K)

    def before_training(self) -> None:
        super().before_training()
        if self.is_classic and self.queue.is_cuda:  # there, the twin pays only with more than two matrices of logits
            return
        parts = ("contrast", "logits", "target")
        overridden = any(getattr(type(self), name) is not getattr(MoCoQueue, name) for name in parts)
        choice = choose_contrast(
            self._lean_twin(), self.contrast, len(self.queue), fast=self.options.fast_path, overridden=overridden
        )
        log_row("loss", choice.description)
        self.is_lean = choice.is_fast

    def _lean_twin(self) -> LeanContrast:
        return LeanContrast(self.T, self.options.soft_share, key_temperature=self.options.key_t, own_similarity=0)

    @classmethod
    def view_plans(cls, options: QueueOptions) -> list[ViewPlan]:
        v1 = replace(augmentation(options, hue=0.4), jitter=1.0, grey_first=True, blur=0.0)
        query = ViewPlan(augmentation(options) if options.aug_plus else v1, options.image_size)
        return with_extra_crops(options, query, replace(query, shuffled=not options.freeze_bn))

    def lr(self, progress: Progress) -> float:
        """As the reference has it, set once an epoch; unless there is a warm-up."""
        if not self.options.warmup_epochs:
            progress = progress._replace(epochs=int(progress.epochs))
        return super().lr(progress)

    def group_norms(self) -> str:
        if (groups := self.options.bn_groups) is None:  # frozen
            return super().group_norms()
        norm.group_batch_norms(self)
        at_once = groups // (dist.world_size() * self.micro_batches)
        norm.set_groups(self, at_once)
        if at_once > 1:
            self.check_norms()
        return f"{groups} groups of {self.options.batch_size // groups}"

    def describe(self) -> list[str]:
        options = self.options
        traits = [f"a queue of {self.K:,}"]
        if self.symmetric:
            traits.append("symmetric")
        if options.soft_share:
            traits.append("soft targets")
        if options.extra_crops:
            traits.append(f"{len(options.extra_crops)} extra crops")
        filling = math.ceil(self.K / (options.batch_size * (2 if self.symmetric else 1)))
        return [
            ", ".join(traits),
            f"the loss may rise up to step {filling + 1:,}, while real keys replace the queue's random ones",
        ]

    def extra_state(self) -> dict[str, Tensor]:
        own = {"queue_images": self.queue_images} if self.options.mask_own_keys else {}
        return own | super().extra_state()

    @classmethod
    def derive(cls, options: QueueOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
        derived = masking(options, fixed, facts)
        if options.bn_groups is None and not options.freeze_bn:
            derived["bn_groups"] = _groups(options, facts.devices)
        return derived

    @classmethod
    def auto(cls, choose: Choose, situation: Situation) -> float:
        small = situation.small_views
        steps = situation.steps
        on_gpu = situation.facts.device == "cuda"
        quarter = 1 << max(0, (situation.facts.images // 4).bit_length() - 1)
        length = max(situation.batch_size, min(65536, quarter))
        choose("moco_k", length, "up to a quarter of the images, so that keys stay fresh")
        momentum = round(max(0.99, min(0.999, 1 - 50 / steps)), 4)
        choose("moco_m", momentum, f"the key encoder lags by 2% of the {steps:,} steps, within 0.99 and 0.999")
        choose("moco_t", 0.1 if small else 0.2, "as in the CIFAR-10 recipe" if small else "as in MoCo v2")
        why = "one direction is the published loss" if on_gpu else "on a CPU, views are dear: use both ways"
        choose("symmetric", not on_gpu, why)
        choose("mask_own_keys", True, "an image must not be its own negative")
        for name, value in {"mlp": True, "aug_plus": True, "optimizer": "sgd"}.items():
            choose(name, value, "as in MoCo v2")
        return 0.12 if small else 0.03

    @classmethod
    def check(cls, options: QueueOptions, images: int, devices: int) -> Iterator[str]:
        if options.bn_groups is None:
            yield from super().check(options, images, devices)
        else:
            check_groups(options.batch_size, options.bn_groups, devices)
            if (mine := options.bn_groups // devices) % (parts := options.micro_batches):
                raise UsageError(f"--micro-batches {parts} must divide a device's {mine} BatchNorm groups")
        if options.bn_groups == 1 and not options.freeze_bn:
            yield "with --bn-groups 1, the network can cheat through BatchNorm"

    @classmethod
    def cost_of_an_image(cls, options: QueueOptions) -> tuple[float, int]:
        crops = sum((size / options.image_size) ** 2 for size in options.extra_crops)
        return (2 if options.symmetric else 1) + crops, options.moco_k


def masking(options: QueueOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
    """A queue that is longer than the data always holds earlier keys of the batch's own images."""
    images = min(facts.images, options.train_images or facts.images)
    if "mask_own_keys" in fixed or options.moco_k <= images:
        return {}
    why = f"the queue ({options.moco_k:,}) is longer than the data ({images:,} images)"
    return {"mask_own_keys": Derived(True, why)}


def _groups(options: QueueOptions, devices: int) -> Derived:
    usual = default_groups(options.batch_size, 1)
    groups = default_groups(options.batch_size, devices * options.micro_batches)
    if groups != usual:
        return Derived(groups, f"{usual} BatchNorm groups can't be shared out equally here, so this run has {groups}")
    return Derived(groups, "about 32 images each, and at least 2 groups" if options.auto else "")


def with_extra_crops(options: QueueOptions, query: ViewPlan, key: ViewPlan) -> list[ViewPlan]:
    """And with --weak-keys. A crop's usual areas shrink with its side, as SCE's do."""
    if options.weak_keys:
        key = replace(key, augmentation=replace(key.augmentation, jitter=0.0, grey=0.0, blur=0.0, solarise=0.0))
    colours = replace(augmentation(options, saturation=0.2), solarise=0.2 if options.colour_strength else 0.0)
    shares = [min(1.0, size / options.image_size) for size in options.extra_crops]
    areas = options.extra_areas or [end for share in shares for end in (options.crop_min * share, share)]
    crops = zip(options.extra_crops, areas[::2], areas[1::2], strict=True)
    return [query, key, *(ViewPlan(replace(colours, crop_min=low, crop_max=high), size) for size, low, high in crops)]
