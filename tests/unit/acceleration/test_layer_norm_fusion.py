"""The inference-only graph rewrites for transformers, against the original networks."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from numerics import assert_near, seeds
from sfda.acceleration import fusion
from sfda.kernels import batch_norm
from sfda.models.heads import make_autocast

dtypes = st.sampled_from([torch.float32, torch.bfloat16])


def run_fused_inference(network, x):
    forward = fusion.build_fused_forward(network, batch_norm.batch_norm_reference, fuse_transformer=True)
    assert forward is not fusion.UNFUSED_FORWARD
    with torch.no_grad(), make_autocast(x):
        return forward(network, x)


@given(st.sampled_from([(), (3,), (2, 5), (2, 3, 3)]), dtypes, st.booleans(), seeds)
def test_fused_linear_and_gelu_match_the_original(batch_shape, dtype, has_bias, seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(24, 40, has_bias), nn.GELU(), nn.Linear(40, 8, has_bias)).eval()
    x = torch.randn(24, *batch_shape).movedim(0, -1)
    assert_near(run_fused_inference(network, x.to(dtype)), network(x), dtype)


class LayerScaleNetwork(nn.Module):
    """A layer scale, followed by sums of products that are not layer scales."""

    def __init__(self):
        super().__init__()
        self.convolution, self.scale = nn.Conv2d(64, 64, 1), nn.Parameter(torch.randn(64))

    def forward(self, x):
        x = self.convolution(x).mul(self.scale.reshape(1, -1, 1, 1)) + x
        half = 0.5 * x
        x = (half + half) * 3 + x
        return x.reshape((1,) * x.dim() + (x.shape[0], -1))


@given(st.integers(5, 12), dtypes, seeds)
def test_fused_layer_scale_preserves_the_input_dtype(side, dtype, seed):
    torch.manual_seed(seed)
    network, x = LayerScaleNetwork().eval(), torch.randn(2, 64, side, side)
    actual = run_fused_inference(network, x.to(dtype))
    assert actual.dtype == dtype
    assert_near(actual, network(x), dtype)
