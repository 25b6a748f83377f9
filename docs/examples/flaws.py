"""python flaws.py WEIGHTS GOOD_FOLDER PHOTO... draws where each photo differs from all good parts."""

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
for photo in photos:
    distances = 1 - (patches(photo) @ bank.T).amax(-1)  # from each patch to the nearest good one
    print(photo, f"{distances.max():.4f}", sep="\t")  # the higher, the likelier a flaw
    picture = Image.fromarray((255 * distances / distances.max().clamp(min=1e-6)).clamp(min=0).byte().numpy())
    picture.resize(Image.open(photo).size, Image.Resampling.BILINEAR).save(f"{Path(photo).stem}-flaws.png")
