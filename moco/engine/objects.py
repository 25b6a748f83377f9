"""Telling apart the backbones and transforms that Python callers pass, which have no names to go by."""

import hashlib
import re
from contextlib import suppress

import numpy as np
import torch
from PIL import Image
from torch import nn

from moco.images.transform import Transform, seed_all

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_DRAWS = 32


def digest_of(backbone: nn.Module | None, transform: Transform | None) -> str | None:
    """The same at every start of one script."""
    if backbone is None and transform is None:
        return None
    digest = hashlib.sha256()
    if backbone is not None:
        digest.update(re.sub(r"0x\w+", "", repr(backbone)).encode())
        # Other weights may be drawn anew at each start. A norm's gains are not, and any training changes them.
        for layer in backbone.modules():
            if isinstance(layer, _NORMS) and layer.weight is not None:
                digest.update(layer.weight.detach().float().cpu().numpy().tobytes())
    if transform is not None:
        effect = _effect(transform)
        if effect == _effect(transform):  # or else it draws from a generator of its own
            digest.update(effect.encode())
    return digest.hexdigest()[:16]


def _effect(transform: Transform) -> str:
    """On a test picture, in so few digits that machines agree."""
    coarse = np.random.RandomState(0).randint(0, 256, (8, 8, 3), np.uint8)
    picture = Image.fromarray(coarse).resize((512, 512), Image.Resampling.NEAREST)
    moments = []
    with suppress(Exception):  # it may take only the user's own images
        for seed in range(_DRAWS):
            seed_all(seed)
            view = transform(picture).double()
            parts = (view, view.diff(), view[0, 0], view[-1, :, 0])  # all, its edges, its top and its left
            moments.append([view.numel(), *(part.abs().mean() for part in parts)])
    return " ".join(f"{moment:.3g}" for moment in torch.tensor(moments).reshape(-1, 5).mean(0))
