import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numerics import dtypes, make_leaf_pair
from sfda.kernels.space_to_depth import space_to_depth_reference, space_to_depth_triton

sides = st.integers(1, 20)


@pytest.mark.triton
@given(st.integers(1, 3), sides, sides, st.integers(0, 3), dtypes)
def test_space_to_depth_matches_reference(device, batch_size, height, width, padding, dtype):
    images, exact_images = make_leaf_pair(torch.randn(batch_size, 3, height, width).to(dtype), device)
    blocks = space_to_depth_triton(images, padding)
    exact = space_to_depth_reference(exact_images, padding)
    upstream = torch.randn(exact.shape).to(dtype)
    blocks.backward(upstream.to(device))
    exact.backward(upstream.double())
    assert blocks.cpu().double().equal(exact)
    assert images.grad.cpu().double().equal(exact_images.grad)
