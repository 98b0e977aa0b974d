import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from numerics import assert_near, dtypes, make_leaf_pair, move_to_device, seeds
from sfda.kernels.frozen_norm import FrozenNormState, frozen_norm_fallback, frozen_norm_reference, frozen_norm_triton
from sfda.kernels.norm_passes import Epilogue

shapes = st.sampled_from([(1, 1, 1, 1), (5, 3), (2, 7, 5, 3), (3, 64, 10, 9), (2, 130, 3, 4), (2, 5, 11)])


@pytest.mark.triton
@settings(max_examples=60)
@given(shapes, dtypes, st.sampled_from(["statistics", "", "relu", "residual", "residual relu", "relu pool"]), seeds)
def test_kernel_matches_float64(device, shape, dtype, parts, seed):
    torch.manual_seed(seed)
    mean, variance, scale, bias = torch.randn(4, shape[1])
    norm = FrozenNormState(mean + 30, variance.exp(), *(() if parts == "statistics" else (scale, bias)))
    epilogue = Epilogue("relu" in parts, (3, 2, 1) if "pool" in parts and len(shape) == 4 else None)
    x, exact_x = make_leaf_pair((30 + 2 * torch.randn(shape)).to(dtype), device)
    residual, exact_residual = (
        make_leaf_pair(torch.randn(shape).to(dtype), device) if "residual" in parts else (None, None)
    )
    y, y_alias, penalty = frozen_norm_triton(x, FrozenNormState(*move_to_device(device, *norm)), residual, epilogue)
    exact_y, _, exact_penalty = frozen_norm_reference(exact_x, norm, exact_residual, epilogue)
    y_grad, alias_grad = torch.randn(2, *y.shape).to(dtype)
    torch.autograd.backward([y, y_alias, 50 * penalty], move_to_device(device, y_grad, alias_grad, None))
    torch.autograd.backward([exact_y, 50 * exact_penalty], [y_grad.double() + alias_grad, None])
    assert_near(y, exact_y, dtype)
    assert_near(penalty, exact_penalty)
    assert_near(x.grad, exact_x.grad, dtype)
    if residual is not None:
        assert_near(residual.grad, exact_residual.grad, dtype)


@given(shapes, st.sampled_from([torch.float32, torch.bfloat16]), st.booleans(), seeds)
def test_fallback_matches_float64(shape, dtype, has_scale, seed):
    torch.manual_seed(seed)
    mean, variance, scale, bias = torch.randn(4, shape[1])
    norm = FrozenNormState(mean + 30, variance.exp(), *((scale, bias) if has_scale else ()))
    x, exact_x = make_leaf_pair((30 + 2 * torch.randn(shape)).to(dtype), "cpu")
    (y, _, penalty), (exact_y, _, exact_penalty) = frozen_norm_fallback(x, norm), frozen_norm_reference(exact_x, norm)
    upstream = torch.randn(shape).to(dtype)
    torch.autograd.backward([y, 50 * penalty], [upstream, None])
    torch.autograd.backward([exact_y, 50 * exact_penalty], [upstream.double(), None])
    assert_near(y, exact_y, dtype)
    assert_near(penalty, exact_penalty)
    assert_near(x.grad, exact_x.grad, dtype)


def test_reference_matches_batch_norm_and_deepinversion_penalty():
    x, (mean, weight, bias), variance = torch.randn(4, 3, 5, 5), torch.randn(3, 3), torch.rand(3) + 0.5
    y, _, penalty = frozen_norm_reference(x, FrozenNormState(mean, variance, weight / (variance + 1e-5).sqrt(), bias))
    torch.testing.assert_close(y, F.batch_norm(x, mean, variance, weight, bias))
    expected = (x.mean((0, 2, 3)) - mean).norm() + (x.var((0, 2, 3), correction=0) - variance).norm()
    torch.testing.assert_close(penalty, expected)


@pytest.mark.parametrize(
    "operation",
    [frozen_norm_reference, frozen_norm_fallback, pytest.param(frozen_norm_triton, marks=pytest.mark.triton)],
)
def test_matching_statistics_give_a_zero_gradient(device, operation):
    x = torch.tensor([[1.0], [3.0]], device=device, requires_grad=True)
    *_, penalty = operation(x, FrozenNormState(*torch.tensor([[2.0], [1.0]], device=device)))
    penalty.backward()
    assert penalty == 0
    assert (x.grad == 0).all()
