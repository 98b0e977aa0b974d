"""Convolutions under the oneDNN workarounds, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from numerics import assert_near, seeds
from samples import HAS_BF16
from sfda.acceleration.onednn_workarounds import OneDnnWorkarounds
from sfda.models.classifier import Classifier
from sfda.models.digit_cnn import PREPROCESSING

DTYPES = [torch.float32, torch.bfloat16] if HAS_BF16 else [torch.float32]
MEMORY_FORMATS = [torch.channels_last, torch.contiguous_format]


def assert_matches_float64(tensors, memory_format, dtype, **options):
    """Check `conv2d(*tensors, **options)` and its gradients, and return the stride that oneDNN received."""
    leaves = [tensor.contiguous(memory_format=memory_format) for tensor in tensors[:2]] + tensors[2:]
    expected = F.conv2d(*(leaf.requires_grad_().double() for leaf in leaves), **options)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16), OneDnnWorkarounds():
        actual = F.conv2d(*leaves, **options)
        with torch.no_grad():
            assert_near(F.conv2d(*leaves, **options), expected, dtype)
    stride, upstream = actual.grad_fn._saved_stride, torch.randn_like(expected)
    assert_near(actual, expected, dtype)
    gradients = (torch.autograd.grad(y, leaves, upstream.to(y.dtype)) for y in (actual, expected))
    for gradient, exact in zip(*gradients, strict=True):
        assert_near(gradient, exact, dtype)
    return stride


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("channel_count", "kernel_size", "stride", "padding", "size"),
    [
        (64, (3, 3), 2, 1, (1, 1)),  # a ResNet's last stage, for 16 x 16 images
        (24, (5, 5), 4, 2, (7, 3)),
        (1, (3, 3), (1, 2), "valid", (7, 3)),
        (3, (1, 1), 2, 0, (32, 32)),  # a shortcut from the input image
        (64, (1, 1), (1, 2), 1, (8, 1)),
        (8, (3, 1), 4, 2, (5, 1)),
    ],
)
def test_faulty_strides_are_replaced(channel_count, kernel_size, stride, padding, size, dtype, memory_format):
    torch.manual_seed(0)
    tensors = [torch.randn(16, channel_count, *shape) for shape in (size, kernel_size)]
    assert assert_matches_float64(tensors, memory_format, dtype, stride=stride, padding=padding)[1] == 1


def make_pairs(min_value, max_value):
    return st.tuples(*[st.integers(min_value, max_value)] * 2)


def test_random_convolutions_match_float64():
    is_rewritten = []

    @settings(max_examples=200)
    @given(
        st.fixed_dictionaries(
            {
                "stride": make_pairs(1, 4),
                "padding": make_pairs(0, 2),
                "dilation": make_pairs(1, 2),
                "groups": st.integers(1, 2),
            }
        ),
        st.sampled_from([1, 3, 16, 64]),
        make_pairs(1, 5),
        make_pairs(0, 9),
        st.booleans(),
        st.sampled_from(MEMORY_FORMATS),
        st.sampled_from(DTYPES),
        seeds,
    )
    def check_convolution(options, group_width, kernel_size, margins, has_bias, memory_format, dtype, seed):
        torch.manual_seed(seed)
        axes = zip(kernel_size, options["dilation"], options["padding"], margins, strict=True)
        size = [max(1, dilation * (side - 1) + 1 - 2 * padding) + margin for side, dilation, padding, margin in axes]
        tensors = [torch.randn(2, group_width * options["groups"], *size), torch.randn(16, group_width, *kernel_size)]
        stride = assert_matches_float64(tensors + [torch.randn(16)] * has_bias, memory_format, dtype, **options)
        is_rewritten.append(stride != options["stride"])

    check_convolution()
    assert 0.1 < sum(is_rewritten) / len(is_rewritten) < 0.9


def test_classifier_applies_the_workarounds_on_a_cpu(cpu):
    network = nn.Sequential(nn.Conv2d(3, 2, 1, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model, strides = Classifier(network, ["a", "b"], PREPROCESSING).copy_to_device(cpu), []
    model.network[0].register_forward_hook(lambda _, __, y: strides.append(y.grad_fn._saved_stride))
    model(torch.randn(2, 3, 32, 32))
    assert strides == [(1, 1)]
