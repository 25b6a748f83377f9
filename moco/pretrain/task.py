"""Pretraining as a task for the loop: the model, its inputs and schedules, and its checkpoints."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from common import dist, hardware, seeded
from moco.builder import MoCo
from moco.checkpoints import checkpoint
from moco.checkpoints.checkpoint import Checkpoint
from moco.config.pretrain import PretrainOptions
from moco.config.schedules import half_cosine, rate_factor
from moco.data.dataset import Dataset
from moco.data.feed import Batch, TrainingFeed
from moco.data.opening import say
from moco.data.order import Order
from moco.engine.executor import Executor, place
from moco.engine.fast_path import use_fast_kernels
from moco.engine.optim import optimizers
from moco.engine.run import Run
from moco.evaluate.features import Extractor
from moco.methods.v3 import MoCoV3
from moco.models import norm
from moco.models.backbones import CUSTOM, NAMES, Architecture
from moco.pretrain.monitor import Monitor


def build_model(options: PretrainOptions, weights: Checkpoint | None, custom: nn.Module | None) -> MoCo | MoCoV3:
    torch.manual_seed(options.seed)
    encoder = partial(_build_encoder, options, options.architecture(custom), weights)
    model: MoCo | MoCoV3
    if options.method == "v3":
        model = MoCoV3(encoder, options.moco_dim, options.moco_mlp_dim, options.moco_t, predictor=options.predictor)
        norm.synchronise_batch_norms(model)
    else:
        sizes = (options.moco_dim, options.moco_k, options.moco_m, options.moco_t, options.mlp)
        model = MoCo(encoder, *sizes, bn_groups=options.bn_groups, symmetric=options.symmetric)
    model.micro_batches = options.micro_batches
    return model


def _build_encoder(
    options: PretrainOptions, architecture: Architecture, weights: Checkpoint | None, num_classes: int
) -> nn.Module:
    network: Any = architecture.build(num_classes)
    if options.method == "v3" and options.arch != CUSTOM:  # each residual block starts as the identity
        for block in network.modules():
            if isinstance(block, BasicBlock | Bottleneck):
                nn.init.zeros_((block.bn3 if isinstance(block, Bottleneck) else block.bn2).weight)
    if options.stop_grad_conv1:
        network.patch_embed.requires_grad_(False)
    if weights is not None:
        count = weights.load_backbone(network, options.arch)
        say("weights", f"all {count} tensors of the backbone from {weights.path}; the head starts anew")
    return network


class Pretraining:
    section = "pretrain"
    figure_names = ("loss", "contrastive_top1")

    def __init__(
        self, run: Run, model: MoCo | MoCoV3, dataset: Dataset, order: Order, feed: TrainingFeed, extractor: Extractor
    ) -> None:
        self.run, self.model, self.order, self.feed = run, model, order, feed
        self.options: PretrainOptions = run.options
        options, precision = self.options, extractor.precision
        self.has_queue = isinstance(model, MoCo)
        place(model, precision)
        # The key encoder's parameters are listed too, though they get no gradient: that is the reference's layout.
        groups_of_parameters = [{"params": list(model.parameters())}]
        self.optimizer = optimizers.make_optimizer(
            options.optimizer, groups_of_parameters, options.momentum, options.weight_decay, precision
        )
        groups = "synchronised over the devices" if dist.world_size() > 1 else "one group"
        if options.bn_groups:
            groups = f"{options.bn_groups} groups of {options.batch_size // options.bn_groups}"
        use_fast_kernels(model, self.optimizer, precision, fast=options.fast_path, groups=groups)
        no_graph_because = options.why_no_graph() or "--micro-batches" * (options.micro_batches > 1)
        self.executor = Executor(model, self.optimizer, precision, no_graph_because=no_graph_because)
        if run.start.checkpoint is not None:
            self._restore(run.start.checkpoint)
        rule = type(self.optimizer).__name__
        say("step", f"{rule} on a batch of {options.batch_size}; {self.executor.description}")
        self.monitor = Monitor(run, model, dataset, extractor, feed)

    def batches(self, steps: range) -> Iterator[Batch]:
        return self.feed.training(self.order, steps, self.options.view_plans(), shuffled=self.has_queue)

    def step(self, batch: Batch, step: int) -> Tensor:
        options, device = self.options, dist.device()
        if options.arch not in NAMES:  # it may have dropout
            torch.manual_seed(seeded.integer((options.seed, step, dist.rank())))
        momentum: float | Tensor = options.moco_m
        if options.moco_m_cos:
            value = 1 - (1 - options.moco_m) * half_cosine(step / self.order.steps_per_epoch / options.epochs)
            momentum = torch.full((), value, device=device)
        inputs: list[Any] = [*batch.views, momentum]
        if batch.shuffle is not None:
            inputs.insert(2, hardware.to_device(torch.from_numpy(batch.shuffle), device))
        if options.mask_own_keys:
            inputs.append(dist.all_gather(hardware.to_device(torch.from_numpy(batch.indices), device)))
        return self.executor.step(inputs, [self.rate(step)])

    def rate(self, step: int) -> float:
        options, epoch = self.options, step / self.order.steps_per_epoch
        if self.has_queue and not options.warmup_epochs:
            epoch = int(epoch)  # as the reference has it: set once an epoch
        base = options.lr if self.has_queue else options.lr * options.batch_size / 256
        return base * rate_factor(
            epoch, options.epochs, cos=options.cos, milestones=options.schedule, warmup=options.warmup_epochs
        )

    def evaluation_is_heavy(self, *, final: bool) -> bool:
        return self.options.knn_freq > 0 and self.monitor.is_due(final=final)

    def evaluate(self, *, final: bool) -> list[str]:
        return self.monitor.check(final=final)

    def checkpoint_entries(self) -> Mapping[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": optimizers.portable_state(self.optimizer),
            "scaler": self.executor.scaler.state_dict(),
            **({"queue_images": self.model.queue_images} if self.options.mask_own_keys else {}),
        }

    def _restore(self, resumed: Checkpoint) -> None:
        resumed.load_model(self.model)
        optimizers.load_state(self.optimizer, resumed.content["optimizer"], resumed.path)
        if resumed.content.get("scaler") and self.executor.scaler.is_enabled():
            self.executor.scaler.load_state_dict(resumed.content["scaler"])
        if "queue_images" in resumed.content:
            self.model.get_buffer("queue_images").copy_(resumed.content["queue_images"])

    def names_to_keep(self) -> tuple[list[str], list[str]]:
        state, options, epoch = self.run.state, self.options, self.run.epoch
        name, lasting = checkpoint.EPOCH.format(epoch - 1), epoch % options.keep_every == 0 or epoch == options.epochs
        recent = [*(old for old in state.recent_files if old != name), "" if lasting else name]
        state.recent_files = recent[-options.keep_last :] if options.keep_last else []
        return [name], [old for old in recent[: -options.keep_last] if old]

    def finish(self) -> dict[str, Any]:
        return {"images": len(self.order.indices), **self.monitor.summary()}
