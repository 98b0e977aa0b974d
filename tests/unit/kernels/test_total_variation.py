import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numerics import assert_near, dtypes, make_leaf_pair, seeds
from sfda.kernels.total_variation import total_variation_fallback, total_variation_reference, total_variation_triton

OPTIMISED = [total_variation_fallback, pytest.param(total_variation_triton, marks=pytest.mark.triton)]
each_implementation = pytest.mark.parametrize("total_variation", [total_variation_reference, *OPTIMISED])
sides = st.sampled_from([1, 2, 7, 33, 60])


@pytest.mark.parametrize("total_variation", OPTIMISED)
@given(st.integers(1, 2), st.sampled_from([1, 3]), sides, sides, dtypes, st.booleans(), seeds)
def test_kernel_matches_float64(
    device, total_variation, batch_size, channel_count, height, width, dtype, channels_last, seed
):
    torch.manual_seed(seed)
    values = torch.randn(batch_size, channel_count, height, width).to(dtype)
    images, exact = make_leaf_pair(
        values.contiguous(memory_format=torch.channels_last) if channels_last else values, device
    )
    actual, expected = total_variation(images), total_variation_reference(exact)
    (2 * actual).backward()
    (2 * expected).backward()
    assert_near(actual, expected)
    assert_near(images.grad, exact.grad, dtype)


@each_implementation
def test_constant_image_has_zero_variation_and_gradient(device, total_variation):
    images = torch.ones(2, 3, 5, 5, device=device, requires_grad=True)
    total = total_variation(images)
    total.backward()
    assert total == 0
    assert (images.grad == 0).all()


@each_implementation
def test_vertical_edge_matches_its_closed_form(device, total_variation):
    images = torch.tensor([[[[0.0, 3.0], [0.0, 3.0]]]], device=device)
    assert total_variation(images).item() == pytest.approx(math.sqrt(18) + 3 + 0 + 3)
