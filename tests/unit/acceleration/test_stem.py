import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sfda.acceleration.stem import compute_stem_conv2d, is_stem

sides = st.integers(1, 20)


@given(sides, sides, st.sampled_from([1, 3, 5, 7]), st.integers(0, 3))
def test_stem_matches_conv2d(height, width, kernel_size, padding):
    layer = nn.Conv2d(3, 5, kernel_size, 2, padding).double()
    images = torch.randn(2, 3, height + kernel_size, width + kernel_size).double()
    assert is_stem(layer)
    torch.testing.assert_close(compute_stem_conv2d(images, layer.weight, layer.bias, padding), layer(images))
