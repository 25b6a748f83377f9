"""Views against torchvision: their pixels, and the distribution of their parameters."""

import math

import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as T

from common import seeded
from moco.config.spec import EncoderSpec
from moco.images.pixels import table_of
from moco.images.views import Augmentation, fitted
from moco.kernels.views import Canvas, Colour, Images, render
from moco.methods.table import METHODS

CANVAS = Canvas(24, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3), torch.device("cpu"))
OPERATIONS = {
    Colour.NONE: lambda image, amount: image,
    Colour.BRIGHTNESS: T.adjust_brightness,
    Colour.CONTRAST: T.adjust_contrast,
    Colour.SATURATION: T.adjust_saturation,
    Colour.HUE: T.adjust_hue,
}


def augmentation(view, method="queue", **settings):
    entry = METHODS[method]
    return entry.load().view_plans(entry.options(**settings))[view].augmentation


RECIPES = {
    "v1": augmentation(0),
    "v2": augmentation(0, aug_plus=True),
    "v3": augmentation(1, method="v3", vertical_flip=True, quarter_turns=True),
}


def noise(count, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randint(12, 90, (count, 2), generator=generator).tolist()
    pictures = [torch.randint(256, (*size, 3), generator=generator).to(dtype) for size in sizes]
    return [p.permute(2, 0, 1) / 255 for p in pictures], Images(
        torch.cat([p.flatten() for p in pictures]), table_of(sizes)
    )


def with_torchvision(picture, view):
    left, top, width, height = view["box"].astype(int).tolist()
    picture = T.resized_crop(picture, top, left, height, width, [24, 24], antialias=True)
    picture = picture.mT if view["transpose"] else picture
    picture = T.horizontal_flip(picture) if view["flip_x"] else picture
    picture = T.vertical_flip(picture) if view["flip_y"] else picture
    for colour, amount in zip(view["colour"].tolist(), view["amount"].tolist(), strict=True):
        picture = OPERATIONS[colour](picture, amount)
    if sigma := float(view["blur"]):
        r = math.ceil(3 * sigma)
        picture = T.gaussian_blur(T.pad(picture, r, padding_mode="edge"), 2 * r + 1, sigma)[:, r:-r, r:-r]
    return T.solarize(picture, 0.5) if view["solarise"] else picture


def worst_error(got, pictures):
    """In grey levels."""
    want = T.normalize(torch.stack(pictures), CANVAS.mean, CANVAS.std)
    return 255 * float(((got - want) * torch.tensor(CANVAS.std).view(3, 1, 1)).abs().max())


@pytest.mark.parametrize("recipe", RECIPES)
def test_pixels_match_torchvision(recipe):
    pictures, images = noise(300)
    views = RECIPES[recipe].draw((0,), np.arange(300), images.sizes, 24)
    assert worst_error(render(images, views, CANVAS), list(map(with_torchvision, pictures, views))) < 0.1


@pytest.mark.parametrize("recipe", RECIPES)
def test_grey_pictures_match_torchvision(recipe):
    pictures, images = noise(100)
    pictures = [picture[:1].expand(3, -1, -1) for picture in pictures]
    images = Images(images.pixels[::3].repeat_interleave(3), images.table)
    views = RECIPES[recipe].draw((0,), np.arange(100), images.sizes, 24)
    assert worst_error(render(images, views, CANVAS), list(map(with_torchvision, pictures, views))) < 0.1


def test_bytes_are_resized_to_within_rounding():
    pictures, images = noise(100, torch.uint8)
    views = Augmentation().draw((0,), np.arange(100), images.sizes, 24)
    assert worst_error(render(images, views, CANVAS), list(map(with_torchvision, pictures, views))) < 1.1


def test_evaluation_is_a_resize_and_a_centre_crop():
    pictures, images = noise(100)
    got = render(images, fitted(images.sizes, EncoderSpec(image_size=24, centre_crop=0.75)), CANVAS)
    assert worst_error(got, [T.center_crop(T.resize(picture, 32), 24) for picture in pictures]) < 0.01


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test, at a level of 1 in 10,000."""
    points = np.concatenate([ours, theirs])
    ours_below, theirs_below = (np.searchsorted(np.sort(x), points, "right") / len(x) for x in (ours, theirs))
    assert np.abs(ours_below - theirs_below).max() < 2.23 * math.sqrt(1 / len(ours) + 1 / len(theirs))


@pytest.mark.parametrize("size", [(375, 500), (32, 32), (20, 300)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    crop, image = v2.RandomResizedCrop(24, (0.2, 1)), torch.empty(3, *size)
    theirs = np.array(
        [[p["left"], p["top"], p["width"], p["height"]] for p in (crop.make_params([image]) for _ in range(4000))]
    )
    ours = RECIPES["v2"].draw((0,), np.arange(20000), np.tile(size, (20000, 1)), 24)["box"].astype(int)
    for figure in (*(lambda boxes, n=n: boxes[:, n] for n in range(4)), lambda boxes: boxes[:, 2] / boxes[:, 3]):
        assert_same_distribution(figure(ours), figure(theirs))


@pytest.mark.parametrize(
    ("recipe", "strengths", "chances"),
    [
        ("v1", (0.4, 0.4, 0.4, 0.4), (1, 0, 0)),
        ("v2", (0.4, 0.4, 0.4, 0.1), (0.8, 0.5, 0)),
        ("v3", (0.4, 0.4, 0.2, 0.1), (0.8, 0.1, 0.2)),
    ],
)
def test_colours_are_distributed_as_the_recipes_say(recipe, strengths, chances):
    torch.manual_seed(0)
    theirs = [v2.ColorJitter(*strengths).make_params([]) for _ in range(3000)]
    views = RECIPES[recipe].draw((0,), np.arange(20000), np.full((20000, 2), 32), 24)
    slots, grey_slot = (slice(1, 5), 0) if recipe == "v1" else (slice(0, 4), 4)
    colours, amounts = views["colour"][:, slots], views["amount"][:, slots]
    events = np.stack(
        [colours.any(1), views["blur"] > 0, views["solarise"], views["colour"][:, grey_slot] > 0, views["flip_x"]]
    )
    assert events.mean(1) == pytest.approx([*chances, 0.2, 0.5], abs=0.012)
    assert np.cov(events) - np.diag(events.var(1)) == pytest.approx(0, abs=0.007)
    assert not views["amount"][:, grey_slot].any()
    for colour in list(Colour)[1:]:
        assert_same_distribution(amounts[colours == colour], [p[f"{colour.name.lower()}_factor"] for p in theirs])
    digits = [1, 4, 16, 64]
    assert_same_distribution((colours[colours.any(1)] - 1) @ digits, [p["fn_idx"].numpy() @ digits for p in theirs])
    if chances[1]:
        assert_same_distribution(views["blur"][views["blur"] > 0], np.linspace(0.1, 2, 5000))


def test_quarter_turns_are_rotations():
    picture = torch.arange(48, dtype=torch.uint8).view(4, 4, 3)
    images = Images(picture.flatten(), table_of([(4, 4)]).repeat(64, 0))
    views = Augmentation(crop_min=1, flip_x=0, quarter_turns=True).draw((0,), np.arange(64), images.sizes, 4)
    got = render(images, views, Canvas(4, (0, 0, 0), (1 / 255,) * 3, torch.device("cpu"))).round().byte()
    assert {tuple(view.permute(1, 2, 0).flatten().tolist()) for view in got} == {
        tuple(picture.rot90(k).flatten().tolist()) for k in range(4)
    }


def test_a_view_depends_on_its_key_and_sample_alone():
    def draw(key, samples):
        return RECIPES["v2"].draw(key, np.array(samples), np.full((len(samples), 2), 100), 24)

    assert draw((0, 1, 0), [5, 9, 2])[1] == draw((0, 1, 0), [9])[0]
    assert len({draw(key, [9]).tobytes() for key in ((0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1), (1, 0, 0))}) == 5


def test_the_mixing_function_is_splitmix64():
    """Its published first output for the seed 0. Were it to change, no stored run would resume exactly."""
    assert seeded._mix(np.zeros(1, np.uint64))[0] == 0xE220A8397B1DCDAF
