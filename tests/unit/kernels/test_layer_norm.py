import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numerics import assert_near, dtypes, move_to_device, seeds
from sfda.kernels.layer_norm import LayerNormState, layer_norm_reference, layer_norm_triton


@pytest.mark.triton
@given(st.sampled_from([2, 40, 192, 1024]), st.integers(1, 5), dtypes, st.integers(0, 2), seeds)
def test_kernel_matches_float64(device, channel_count, row_count, dtype, term_count, seed):
    torch.manual_seed(seed)
    x, (weight, bias) = (
        (3 + torch.randn(row_count, 2, channel_count)).to(dtype).transpose(0, 1),
        torch.randn(2, channel_count),
    )
    residual_and_scale = [torch.randn(2, row_count, channel_count), torch.randn(channel_count)][:term_count]
    total, y = layer_norm_triton(
        x.to(device),
        LayerNormState(*move_to_device(device, weight, bias), 1e-3),
        dtype,
        *move_to_device(device, *residual_and_scale),
    )
    exact = layer_norm_reference(
        x.double(), LayerNormState(weight.double(), bias.double(), 1e-3), torch.float64, *residual_and_scale
    )
    assert (total.dtype, y.dtype) == (torch.float32 if term_count else dtype, dtype)
    assert_near(total, exact[0])
    assert_near(y, exact[1], dtype)
