"""The backbones whose output format 1's releases misread: they took the first token for a class token."""

import torch

from moco.checkpoints.format import DataRecord
from moco.config.spec import EncoderSpec
from moco.models import transformers
from moco.models.transformers import HUGGING_FACE


def was_misread(then: DataRecord, spec: EncoderSpec) -> bool:
    if not then.clues or not spec.arch.startswith(HUGGING_FACE):
        return False
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        body = transformers.build(spec.arch.removeprefix(HUGGING_FACE), spec.arch_config).eval()
        pooling = body.pooling(torch.zeros(1, 3, spec.image_size, spec.image_size))
    return pooling != "pooler" and (pooling != "class token" or body.shuffles)
