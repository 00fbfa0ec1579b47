import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as tv
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from moco.config.schema import Augment
from moco.data.draws import hashed, uniform
from moco.data.spec import ImageSpec
from moco.data.views import ops
from moco.data.views.augment import Augmenter, draw_boxes, draw_colours, draw_warps, warp_matrices
from tests.helpers import config

SEEDS = hashed(np.arange(24))
EVERYTHING = Augment(crop=0.2, flip=0.5, jitter=0.8, saturation=0.4, hue=0.1, grey=0.2, blur=0.5, solarise=0.5)
SPEC = ImageSpec(size=16, channels=3, mean=[0.5] * 3, std=[0.25] * 3)


@pytest.fixture
def images():
    return torch.rand(24, 3, 20, 26, generator=torch.Generator().manual_seed(0))


def augmented(augmenter, images, seeds):
    return augmenter.apply(images, torch.from_numpy(augmenter.draw(seeds, 1, images.shape[2:])), 1)


def apply(steps, images):
    for operation, values in steps:
        images = operation(images, torch.tensor(values, dtype=torch.float32)[..., None, None])
    return images


@pytest.mark.parametrize("size", [7, 16, 40])
def test_crop_and_flip_match_torchvision(images, size):
    boxes = torch.from_numpy(draw_boxes(SEEDS, 20, 26, EVERYTHING))
    assert 0 < boxes[:, 4].sum() < len(boxes)
    for image, box, ours in zip(images, boxes.int().tolist(), ops.resized_crop(images, boxes[..., None, None], size)):
        expected = tv.resized_crop(image, *box[:4], [size, size], antialias=True)
        torch.testing.assert_close(ours, tv.horizontal_flip(expected) if box[4] else expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("shape", [(32, 32), (30, 200)])
def test_boxes_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(1, *shape), [0.2, 1], [3 / 4, 4 / 3]) for _ in range(1000)]
    )
    ours = draw_boxes(hashed(np.arange(1000)), *shape, EVERYTHING)
    assert all(ks_2samp(ours[:, i], theirs[:, i], method="asymp").pvalue > 1e-3 for i in range(4))


@pytest.mark.parametrize(("angle", "shift", "scale", "shear"), [(25, (2, -1), 1.2, 0), (-70, (0, 3), 0.8, 15)])
def test_a_warp_matches_torchvision_inside_the_image(images, angle, shift, scale, shear):
    images = images[..., :20]
    drawn = np.radians([angle]), np.array([shift]) / 20, np.array([scale]), np.radians([shear])
    ours = apply([(ops.warp, warp_matrices(*drawn).repeat(len(images), 0))], images)
    theirs, inside = (
        tv.affine(some, angle, shift, scale, [shear, 0], tv.InterpolationMode.BILINEAR)
        for some in (images, torch.ones_like(images))
    )
    assert (inside > 0.9999).float().mean() > 0.4
    torch.testing.assert_close(ours[inside > 0.9999], theirs[inside > 0.9999], atol=2e-4, rtol=0)


def test_warps_fill_their_limits():
    def drawn(**limits):
        return draw_warps(hashed(np.arange(2000)), Augment(**limits))[0][1]

    found = {
        (-30, 30): np.degrees(np.arcsin(drawn(degrees=30)[:, 1])),
        (-0.2, 0.2): drawn(translate=0.2)[:, 5] / 2,
        (0.7, 1.3): 1 / drawn(zoom=0.3)[:, 0],
        (-10, 10): np.degrees(np.arctan(drawn(shear=10)[:, 1])),
    }
    for limits, values in found.items():
        assert ks_2samp(values, np.linspace(*limits, 2000), method="asymp").pvalue > 1e-3
    assert not draw_warps(SEEDS, Augment())


def test_hue_matches_torchvision(images):
    images[0], images[1, 1] = 0.5, images[1, 2]  # grey, and a tie between channels
    turns = torch.linspace(-0.5, 0.5, len(images))
    expected = torch.stack([tv.adjust_hue(image, float(turn)) for image, turn in zip(images, turns)])
    torch.testing.assert_close(ops.shift_hue(images, turns), expected, atol=1e-5, rtol=0)


def test_jitter_is_torchvisions_in_each_samples_own_order(images):
    ours = apply(draw_colours(SEEDS, Augment(saturation=0.4, hue=0.2), 0, 3, 20), images)
    draws, orders = uniform(hashed(SEEDS, 1), 13), set()
    for image, result, row in zip(images, ours, draws):
        adjust = [tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue]
        amounts = [*(0.6 + 0.8 * row[1:4]), 0.2 * (2 * row[4] - 1)]
        for index in np.argsort(row[5:9]):
            image = adjust[index](image, amounts[index])
        orders.add(tuple(np.argsort(row[5:9])))
        torch.testing.assert_close(result, image, atol=1e-4, rtol=0)
    assert len(orders) > 10


def test_grey_and_solarise_match_torchvision(images):
    grey = apply(draw_colours(SEEDS, Augment(jitter=0, grey=1), 0, 3, 20), images)
    torch.testing.assert_close(grey, tv.rgb_to_grayscale(images, 3))
    solarise = Augment(jitter=0, solarise=1)
    torch.testing.assert_close(apply(draw_colours(SEEDS, solarise, 1, 3, 20), images), tv.solarize(images, 0.5))
    assert draw_colours(SEEDS, solarise, 0, 3, 20) == []


def test_blur_matches_torchvision(images):
    ours = apply(draw_colours(SEEDS, Augment(jitter=0, blur=1), 0, 3, 224), images)
    for image, result, draw in zip(images, ours, uniform(hashed(SEEDS, 1), 13)[:, 11]):
        torch.testing.assert_close(result, tv.gaussian_blur(image, [13, 13], [0.1 + 1.9 * draw] * 2), atol=1e-5, rtol=0)


def test_an_operation_that_is_not_drawn_changes_nothing(images):
    rare = Augment(jitter=1e-9, saturation=0.4, hue=0.1, grey=1e-9, blur=1e-9, solarise=1e-9)
    torch.testing.assert_close(apply(draw_colours(SEEDS, rare, 1, 3, 20), images), images)


def test_identical_images_get_different_views_that_depend_on_their_seed_alone(images):
    same = (images[:1] * 255).byte().expand(24, -1, -1, -1)
    augmenter = Augmenter(EVERYTHING, SPEC, torch.device("cpu"))
    views = augmented(augmenter, same, SEEDS)
    assert views.is_contiguous(memory_format=torch.channels_last)
    assert not any(torch.allclose(a, b) for a, b in itertools.combinations(views, 2))
    torch.testing.assert_close(augmented(augmenter, same[5:9], SEEDS[5:9]), views[5:9])


@pytest.mark.parametrize("shape", [(50, 200), (200, 50), (20, 900)])
@pytest.mark.parametrize("crop", [0.2, 0.9])
def test_crops_of_a_long_image_vary_and_reach_every_part(shape, crop):
    boxes = draw_boxes(hashed(np.arange(4000)), *shape, Augment(crop=crop), anywhere=True).astype(int)
    assert np.unique(boxes, axis=0, return_counts=True)[1].max() < 0.01 * len(boxes)
    seen = np.zeros(shape, dtype=bool)
    for top, left, tall, wide, _ in boxes:
        assert top + tall <= shape[0] and left + wide <= shape[1] and 2 / 3 < tall / wide < 3 / 2
        seen[top : top + tall, left : left + wide] = True
    assert seen.any(0).all() and seen.any(1).all() and seen.mean() > 0.999


@pytest.mark.parametrize("shape", [(28, 28), (30, 40)])
def test_an_image_that_is_not_long_keeps_the_boxes_of_format_one(shape):
    arguments = hashed(np.arange(4000)), *shape, Augment(crop=0.95)
    assert np.array_equal(draw_boxes(*arguments), draw_boxes(*arguments, anywhere=True))


def test_quarter_turns_and_vertical_flips_are_torchs_and_equally_likely():
    image, seeds = torch.randint(0, 256, (1, 3, 16, 16), dtype=torch.uint8), hashed(np.arange(800))

    def views(**settings):
        augmenter = Augmenter(Augment(jitter=0, **settings), SPEC, torch.device("cpu"))
        return augmenter.apply(image.expand(800, -1, -1, -1), torch.from_numpy(augmenter.draw(seeds, 0)), 0)

    plain = views()[:1]
    turned = [plain.rot90(quarters, (2, 3)) for quarters in range(4)]
    flipped = [one.flip(2) for one in turned]
    for found, wanted in (
        (views(turn=1), turned),
        (views(flip_vertical=0.5), [plain, flipped[0]]),
        (views(turn=1, flip_vertical=0.5), turned + flipped),
    ):
        counts = [int((found == one).flatten(1).all(1).sum()) for one in wanted]
        assert sum(counts) == 800 and min(counts) > 0.75 * 800 / len(wanted)


@pytest.mark.parametrize("aspect", [[1, 1], [0.25, 4], [2, 3]])
def test_crops_take_the_range_of_aspect_ratios(aspect):
    augment = config("augment.crop=0.05 augment.aspect={},{}".format(*aspect)).augment
    boxes = draw_boxes(hashed(np.arange(2000)), 600, 600, augment, anywhere=True)
    ratios = boxes[:, 3] / boxes[:, 2]
    np.testing.assert_allclose([ratios.min(), ratios.max()], aspect, rtol=0.03)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, :2] + boxes[:, 2:4] <= 600).all()
