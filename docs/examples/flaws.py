"""python flaws.py WEIGHTS GOOD_FOLDER PHOTO... writes NAME-flaws.png: bright where it differs from all good parts."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

from moco import api

weights, good, *photos = sys.argv[1:]
encoder, preprocess = api.load(weights, patches=True)


@torch.no_grad()
def patches(path):
    return F.normalize(encoder(preprocess(path)[None]).patches[0], dim=-1)  # [h, w, width]


bank = torch.cat([patches(path).flatten(0, 1) for path in sorted(Path(good).iterdir())])
maps = [1 - (patches(photo) @ bank.T).amax(-1) for photo in photos]  # from each patch to the nearest good one
white = max(1e-6, *(distances.max() for distances in maps))  # one scale for all, so that good parts stay dark
for photo, distances in zip(photos, maps, strict=True):
    print(photo, f"{distances.max():.4f}", sep="\t")  # the higher, the likelier a flaw
    picture = Image.fromarray((255 * distances / white).clamp(min=0).byte().numpy())
    picture.resize(Image.open(photo).size, Image.Resampling.BILINEAR).save(f"{Path(photo).stem}-flaws.png")
