import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numerics import assert_near, dtypes, move_to_device, seeds
from sfda.data.augmentation import CLEAN, MILD, Augmentation
from sfda.data.preprocessing import Preprocessing
from sfda.kernels.views import make_views, make_views_reference, make_views_triton

STRONG = Augmentation(
    min_area=0.08, max_aspect=2, shift=True, rotation=90, flip=True, blur=0.5, colour=1, grey=0.3, invert=0.3
)
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
SHAPES = [((1, 1), (1, 1)), ((5, 5), (4, 4)), ((16, 16), (16, 16)), ((37, 20), (23, 9)), ((8, 40), (7, 33))]
each_implementation = pytest.mark.parametrize(
    "operation", [make_views_reference, pytest.param(make_views_triton, marks=pytest.mark.triton)]
)


def sample_transforms(augmentation, side, size, view_count, batch_size):
    preprocessing = Preprocessing(resize=side, size=size, mean=MEAN, std=STD)
    transforms = augmentation.sample_transforms(view_count * batch_size, preprocessing, torch.device("cpu"))
    return transforms.view(view_count, batch_size, -1)


@pytest.mark.triton
@given(st.sampled_from(SHAPES), st.integers(1, 3), st.integers(1, 3), dtypes, seeds)
def test_kernel_matches_float64(device, sides, view_count, batch_size, dtype, seed):
    torch.manual_seed(seed)
    side, size = sides
    pixels, rows = torch.randint(256, (4, *side, 3), dtype=torch.uint8), torch.randint(4, (batch_size,))
    transforms = sample_transforms(STRONG, side, size, view_count, batch_size)
    actual = make_views_triton(*move_to_device(device, pixels, rows, transforms), size, MEAN, STD, dtype)
    assert actual.dtype == dtype
    assert actual[0].is_contiguous(memory_format=torch.channels_last)
    assert_near(actual, make_views_reference(pixels, rows, transforms.double(), size, MEAN, STD, torch.float64), dtype)


@each_implementation
@pytest.mark.parametrize(("side", "size"), [((12, 12), (12, 12)), ((16, 16), (12, 12)), ((15, 30), (12, 20))])
def test_clean_view_is_the_normalised_centre_crop(device, operation, side, size):
    pixels = torch.randint(256, (3, *side, 3), dtype=torch.uint8)
    top, left = round((side[0] - size[0]) / 2), round((side[1] - size[1]) / 2)
    rows, transforms = torch.tensor([2, 0]), sample_transforms(CLEAN, side, size, 1, 2)
    views = operation(*move_to_device(device, pixels, rows, transforms), size, MEAN, STD, torch.float32)
    crop = pixels[rows, top : top + size[0], left : left + size[1]]
    assert_near(views[0].permute(0, 2, 3, 1), (crop / 255 - torch.tensor(MEAN)) / torch.tensor(STD))


def augment_image(augmentation, image, view_count=64):
    torch.manual_seed(0)
    side = tuple(image.shape[:2])
    transforms = sample_transforms(augmentation, side, side, 1, view_count)
    views = make_views_reference(
        image[None], torch.zeros(view_count, dtype=torch.long), transforms, side, (0,) * 3, (1 / 255,) * 3, torch.float
    )
    return views[0].permute(0, 2, 3, 1).round()


def test_each_augmentation_applies_its_transform():
    image = torch.randint(256, (8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    flips = augment_image(Augmentation(flip=True), image)
    is_flipped, is_unchanged = ((flips == expected).flatten(1).all(1) for expected in (image.flip(1), image))
    assert (is_flipped ^ is_unchanged).all()
    assert 20 < is_flipped.sum() < 44
    grey = augment_image(Augmentation(grey=1), image)
    assert (grey - (image.float() @ torch.tensor([0.299, 0.587, 0.114]))[..., None]).abs().max() <= 0.51
    assert (augment_image(Augmentation(invert=1), image) == 255 - image).all()
    assert augment_image(Augmentation(blur=1), image).std() < 0.8 * image.float().std()
    recoloured_grey = augment_image(Augmentation(colour=1), image[..., :1].repeat(1, 1, 3))
    assert (recoloured_grey.amax(3) - recoloured_grey.amin(3)).max() <= 1
    assert len(augment_image(STRONG, image).unique(dim=0)) == 64


@given(st.floats(0.05, 1), st.floats(1, 2), seeds)
def test_crops_are_in_bounds_and_have_the_configured_area(min_area, max_aspect, seed):
    torch.manual_seed(seed)
    augmentation = Augmentation(min_area=min_area, max_aspect=max_aspect, shift=True)
    affine = sample_transforms(augmentation, 64, 32, 1, 50)[0, :, :6]
    corners = affine.view(-1, 2, 3) @ torch.tensor([[-0.5, 31.5], [-0.5, 31.5], [1, 1]])
    assert -0.501 <= corners.min() <= corners.max() <= 63.501
    areas = affine[:, 0] * affine[:, 4]
    assert min_area - 1e-4 <= areas.min() <= areas.max() <= 1 + 1e-4


def test_chunked_views_match_reference():
    pixels, rows = torch.randint(256, (4, 500, 500, 3), dtype=torch.uint8), torch.tensor([3, 0, 3, 1, 2])
    arguments = (pixels, rows, torch.rand(2, 5, 18), (8, 8), (0, 0, 0), (1, 1, 1), torch.float32)
    views = make_views(*arguments)
    torch.testing.assert_close(views, make_views_reference(*arguments))
    assert views[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"grey": 0.5}, {"blur": 1}, {"min_area": 1, "max_aspect": 1, "shift": False, "flip": False}],
    ids=str,
)
def test_skipping_unused_steps_leaves_views_unchanged(overrides):
    augmentation, pixels = MILD.apply_overrides(overrides), torch.randint(256, (4, 37, 37, 3), dtype=torch.uint8)
    transforms = sample_transforms(augmentation, 37, 32, 1, 4)
    arguments = (pixels, torch.arange(4), transforms, (32, 32), (0.5,) * 3, (0.5,) * 3, torch.float32)
    assert not all(augmentation.required_ops)
    actual = make_views_reference(*arguments, augmentation.required_ops)
    torch.testing.assert_close(actual, make_views_reference(*arguments), atol=1e-3, rtol=0)
