import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numerics import assert_near, dtypes, make_leaf_pair
from sfda.kernels.roll import roll_reference, roll_triton

sides = st.integers(1, 20)


@pytest.mark.parametrize("operation", [roll_reference, pytest.param(roll_triton, marks=pytest.mark.triton)])
@given(shape=st.tuples(sides, sides), shifts=st.tuples(st.integers(-30, 30), st.integers(-30, 30)), dtype=dtypes)
def test_roll_matches_torch_roll(device, operation, shape, shifts, dtype):
    images, exact_images = make_leaf_pair(torch.randn(2, 3, *shape), device)
    rolled, exact = operation(images, torch.tensor(shifts, device=device), dtype), exact_images.roll(shifts, (2, 3))
    upstream = torch.randn(exact.shape).to(dtype)
    rolled.backward(upstream.to(device))
    exact.backward(upstream.double())
    assert rolled.dtype == dtype
    assert_near(rolled, exact, dtype)
    assert_near(images.grad, exact_images.grad)
