"""MoCo v1 and v2 (arXiv 1911.05722, 2003.04297): a query is told from a queue of keys that a momentum encoder made."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import dist
from common.errors import UsageError
from moco.config.groups import check_groups, default_groups
from moco.config.resolve import Derived
from moco.images.views import ViewPlan
from moco.methods.losses import Target, soft_contrast, soft_target
from moco.methods.method import Choose, Inputs, Method, Metrics, NewEncoder, Situation, augmentation, momentum_update
from moco.methods.table import PretrainOptions
from moco.models import norm
from moco.models.heads import get_head, set_head


class MoCoQueue(Method):
    """The attribute names are those of facebookresearch/moco's checkpoints."""

    encoder_name, scales_lr, zero_init_residual = "encoder_q", False, False
    queue: Tensor  # [dim, K], unit columns, in a ring
    queue_ptr: Tensor
    queue_images: Tensor  # [K]: the image that each key came from

    def __init__(self, options: PretrainOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        self.K, self.T, self.symmetric = options.moco_k, options.moco_t, options.symmetric
        self.encoder_q = new_encoder(num_classes=options.moco_dim)
        self.width = get_head(self.encoder_q).in_features
        if options.mlp:
            last = get_head(self.encoder_q)
            set_head(self.encoder_q, nn.Sequential(nn.Linear(last.in_features, last.in_features), nn.ReLU(), last))
        self.encoder_k = copy.deepcopy(self.encoder_q).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(options.moco_dim, self.K), dim=0))
        self.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.long))
        self.register_buffer("queue_images", torch.full((self.K,), -1), persistent=False)

    def loss(self, inputs: Inputs) -> Metrics:
        if self.options.soft_share or self.options.extra_crops:
            metrics = self.mean_over_pairs(inputs)
            return metrics | {"loss": 2 * metrics["loss"]} if self.symmetric else metrics
        # [N, 1 + K], or 2N rows if symmetric: cosines / T, with the positive first and -inf for a masked key.
        logits = self.contrast(inputs)
        loss = F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))  # InfoNCE
        is_nearest = logits[:, 0] > logits.detach()[:, 1:].amax(1)
        return {"loss": 2 * loss if self.symmetric else loss, "contrastive_top1": 100 * is_nearest.float().mean()}

    def contrast(self, inputs: Inputs) -> Tensor:
        """Algorithm 1 of the paper, up to the logits. With the symmetric loss, the second direction's come below."""
        (im_q, im_k), (shuffle, images) = inputs.views, self._shuffle_and_images(inputs)
        momentum_update(self.encoder_k, self.encoder_q, inputs.momentum)

        k = self._keys(im_k)[shuffle.argsort()]  # [global N, dim], unshuffled
        logits = self._logits(im_q, k, images)
        if not self.symmetric:
            self._enqueue(k, images)
            return logits

        # Now the queries are the shuffled ones. Both directions meet the queue as it was.
        other_k, other_images = self._keys(im_q)[shuffle], None if images is None else images[shuffle]
        logits = torch.cat([logits, self._logits(im_k, other_k, other_images)])
        self._enqueue(k, images)
        self._enqueue(other_k, other_images)
        return logits

    def mean_over_pairs(self, inputs: Inputs) -> Metrics:
        """The same with a soft target and any extra crops: each key against the queries of all other views."""
        options, views, (shuffle, images) = self.options, inputs.views, self._shuffle_and_images(inputs)
        mine = dist.share(len(shuffle))
        natural = torch.arange(len(shuffle), device=shuffle.device)
        unshuffle = shuffle.argsort()
        momentum_update(self.encoder_k, self.encoder_q, inputs.momentum)
        keys = {1: self._keys(views[1])[unshuffle]} | ({0: self._keys(views[0])} if self.symmetric else {})

        def target(k: Tensor, order: Tensor) -> Target:
            rows = order[mine]
            left_out = None if images is None else images[rows, None] == self.queue_images
            return soft_target(
                k[rows], self.queue.T, share=options.soft_share, key_T=options.key_t, own=0, left_out=left_out
            )

        targets, results = {number: target(k, natural) for number, k in keys.items()}, []
        for number, view in enumerate(views):
            if against := [other for other in keys if other != number]:
                q = self.query(view).to(self.queue.dtype)
                is_shuffled = number == 1 and inputs.shuffle is not None
                its_targets = [target(keys[other], shuffle) if is_shuffled else targets[other] for other in against]
                results += [torch.stack(soft_contrast(q, each, self.T)) for each in its_targets]
        for k in keys.values():
            self._enqueue(k, images)
        loss, top1 = torch.stack(results).mean(0)
        return {"loss": loss, "contrastive_top1": top1}

    def query(self, view: Tensor) -> Tensor:
        return self.encode(self.encoder_q, view)

    def _shuffle_and_images(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The second view comes shuffled, so that a key and its query meet other BatchNorm groups."""
        shuffle, im_k = inputs.shuffle, inputs.views[1]
        if shuffle is None:
            shuffle = torch.arange(len(im_k) * dist.world_size(), device=im_k.device)
        if not self.options.mask_own_keys or inputs.images is None:
            return shuffle, None
        return shuffle, dist.all_gather(inputs.images)

    def _embed(self, encoder: nn.Module, view: Tensor) -> Tensor:
        return F.normalize(self.encode(encoder, view).to(self.queue.dtype), dim=1)

    @torch.no_grad()
    def _keys(self, view: Tensor) -> Tensor:
        return dist.all_gather(self._embed(self.encoder_k, view))

    def _logits(self, view: Tensor, k: Tensor, images: Tensor | None) -> Tensor:
        """`k` and `images` cover the global batch, in the queries' order."""
        mine = dist.share(len(k))
        q = self._embed(self.encoder_q, view) / self.T  # [N, dim]; cheaper than dividing the logits
        with torch.autocast(q.device.type, enabled=False):  # 1 / T would magnify half precision's rounding
            l_pos = (q * k[mine]).sum(1, keepdim=True)  # [N, 1]
            l_neg = q @ self.queue.clone()  # [N, K]; the backward pass needs the queue as it is now
        if images is not None:  # an image's earlier keys are no negatives
            l_neg = l_neg.masked_fill(images[mine, None] == self.queue_images, -torch.inf)
        return torch.cat([l_pos, l_neg], 1)

    def _enqueue(self, k: Tensor, images: Tensor | None) -> None:
        """The queue may have any length. The pointer stays on the device, so that the host never waits for it."""
        newest = torch.arange(max(0, len(k) - self.K), len(k), device=k.device)
        slots = (self.queue_ptr + newest) % self.K
        self.queue.index_copy_(1, slots, k[-self.K :].T)
        if images is not None:
            self.queue_images.index_copy_(0, slots, images[-self.K :])
        self.queue_ptr.add_(len(k)).remainder_(self.K)

    @classmethod
    def view_plans(cls, options: PretrainOptions) -> list[ViewPlan]:
        v1 = replace(augmentation(options, hue=0.4), jitter=1.0, grey_first=True, blur=0.0)
        query = ViewPlan(augmentation(options) if options.aug_plus else v1, options.image_size)
        return with_extra_crops(options, query, replace(query, shuffled=not options.freeze_bn))

    def lr(self, epochs_done: float) -> float:
        """As the reference has it, set once an epoch; unless there is a warm-up."""
        return super().lr(epochs_done if self.options.warmup_epochs else int(epochs_done))

    def group_norms(self) -> str:
        if (groups := self.options.bn_groups) is None:  # frozen
            return super().group_norms()
        norm.group_batch_norms(self)
        norm.set_groups(self, groups // (dist.world_size() * self.micro_batches))
        return f"{groups} groups of {self.options.batch_size // groups}"

    def describe(self) -> list[str]:
        filling = -(-self.K // (self.options.batch_size * (2 if self.symmetric else 1)))
        options = self.options
        traits = {
            "symmetric": self.symmetric,
            "soft targets": options.soft_share,
            f"{len(options.extra_crops)} extra crops": options.extra_crops,
        }
        return [
            ", ".join([f"a queue of {self.K:,}", *(words for words, holds in traits.items() if holds)]),
            f"the loss may rise up to step {filling + 1:,}, while real keys replace the queue's random ones",
        ]

    def extra_state(self) -> dict[str, Tensor]:
        return {"queue_images": self.queue_images} if self.options.mask_own_keys else {}

    @classmethod
    def derive(cls, options: PretrainOptions, devices: int) -> dict[str, Derived]:
        if options.bn_groups is not None or options.freeze_bn:
            return {}
        usual, groups = (default_groups(options.batch_size, parts) for parts in (1, devices * options.micro_batches))
        if groups != usual:
            why = f"{usual} BatchNorm groups can't be shared out equally here, so this run has {groups}"
            return {"bn_groups": Derived(groups, why)}
        return {"bn_groups": Derived(groups, "about 32 images each, and at least 2 groups" if options.auto else "")}

    @classmethod
    def auto(cls, choose: Choose, situation: Situation) -> float:
        small, steps, on_gpu = situation.small_views, situation.steps, situation.facts.device == "cuda"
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
    def check(cls, options: PretrainOptions, images: int, devices: int) -> Iterator[str]:
        if options.bn_groups is None:
            yield from super().check(options, images, devices)
        else:
            check_groups(options.batch_size, options.bn_groups, devices)
            if (mine := options.bn_groups // devices) % (parts := options.micro_batches):
                raise UsageError(f"--micro-batches {parts} must divide a device's {mine} BatchNorm groups")
        if options.moco_k > images:
            yield (
                f"the queue ({options.moco_k:,}) is longer than the data ({images:,} images), so it holds each image "
                "several times over: lower --moco-k, or try --config auto"
            )
        if options.bn_groups == 1 and not options.freeze_bn:
            yield "with --bn-groups 1, the network can cheat through BatchNorm"

    @classmethod
    def cost_of_an_image(cls, options: PretrainOptions) -> tuple[float, int]:
        crops = sum((size / options.image_size) ** 2 for size in options.extra_crops)
        return (2 if options.symmetric else 1) + crops, options.moco_k


def with_extra_crops(options: PretrainOptions, query: ViewPlan, key: ViewPlan) -> list[ViewPlan]:
    """And with --weak-keys. A crop's usual areas shrink with its side, as SCE's do."""
    if options.weak_keys:
        key = replace(key, augmentation=replace(key.augmentation, jitter=0.0, grey=0.0, blur=0.0, solarise=0.0))
    colours = replace(augmentation(options, saturation=0.2), solarise=0.2 if options.colour_strength else 0.0)
    shares = [min(1.0, size / options.image_size) for size in options.extra_crops]
    areas = options.extra_areas or [end for share in shares for end in (options.crop_min * share, share)]
    crops = zip(options.extra_crops, areas[::2], areas[1::2], strict=True)
    return [query, key, *(ViewPlan(replace(colours, crop_min=low, crop_max=high), size) for size, low, high in crops)]
