import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from numerics import assert_near, seeds
from samples import has_equal_weights
from sfda.acceleration import winograd
from sfda.acceleration.winograd import WinogradConv2d, compute_winograd_conv2d
from sfda.models.architectures import build_classifier

sizes = st.integers(1, 11)


@pytest.fixture(autouse=True)
def avx2_cpu(monkeypatch):
    monkeypatch.setattr(winograd, "has_avx512", lambda: False)


@pytest.fixture
def winograd_calls(monkeypatch):
    """One entry for each convolution that is computed by Winograd's algorithm."""
    calls = []
    monkeypatch.setattr(
        winograd, "compute_winograd_conv2d", lambda *args: calls.append(1) or compute_winograd_conv2d(*args)
    )
    return calls


@pytest.fixture
def digit_model():
    """A classifier whose second and third convolutions are eligible."""
    torch.manual_seed(0)
    return build_classifier("digit-cnn", ["a", "b", "c"], False).eval()


def list_layer_types(model):
    return [type(layer) for layer in model.modules() if isinstance(layer, nn.Conv2d)]


@given(sizes, sizes, sizes, sizes, sizes, st.sampled_from([(3, 1, 1), (5, 2, 2)]), st.booleans(), seeds)
@settings(max_examples=50)
def test_values_and_gradients_match_float64(
    batch_size, in_channels, out_channels, height, width, geometry, has_bias, seed
):
    torch.manual_seed(seed)
    layer = nn.Conv2d(in_channels, out_channels, *geometry, bias=has_bias)
    x = torch.randn(batch_size, in_channels, 2 * height - seed % 2, width)
    leaves = [x.requires_grad_(), *layer.parameters()]
    actual = compute_winograd_conv2d(x, layer.weight, layer.bias).mul_(2)
    expected = 2 * nn.functional.conv2d(*(leaf.double() for leaf in leaves), stride=geometry[1], padding=geometry[2])
    assert_near(actual, expected)
    upstream = torch.randn_like(actual)
    for gradient, exact in zip(*(torch.autograd.grad(y, leaves, upstream) for y in (actual, expected)), strict=True):
        assert_near(gradient, exact)


@pytest.mark.parametrize(
    "overrides",
    [
        {"kernel_size": 5, "padding": 2},
        {"stride": 2},
        {"padding": (1, 0)},
        {"dilation": 2},
        {"groups": 2},
        {"kernel_size": (3, 1)},
        {"padding_mode": "reflect"},
        {"in_channels": 64},
    ],
    ids=str,
)
def test_unsupported_convolutions_are_not_swapped(overrides):
    options = {"in_channels": 128, "out_channels": 128, "kernel_size": 3, "padding": 1}
    network = nn.Sequential(nn.Conv2d(**options), nn.Conv2d(**options | overrides))
    winograd.swap_convolutions(network)
    assert list_layer_types(network) == [WinogradConv2d, nn.Conv2d]


@pytest.mark.parametrize("training", [False, True])
def test_copy_to_device_swaps_convolutions_and_to_plain_module_restores_them(
    digit_model, cpu, winograd_calls, training
):
    inputs = torch.randn(48, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    swapped = digit_model.train(training).copy_to_device(cpu)
    assert list_layer_types(swapped) == [nn.Conv2d, WinogradConv2d, WinogradConv2d]
    assert list_layer_types(digit_model) == [nn.Conv2d] * 3
    assert has_equal_weights(swapped, digit_model)
    assert_near(swapped(inputs), digit_model(inputs))
    assert len(winograd_calls) == 2

    swapped.load_state_dict(digit_model.state_dict())  # training mode updated the statistics, with rounding errors
    restored = swapped.to_plain_module()
    assert list_layer_types(restored) == [nn.Conv2d] * 3
    assert has_equal_weights(restored, digit_model)
    assert restored(inputs).equal(digit_model.eval()(inputs))
    assert len(winograd_calls) == 2


def test_small_batches_use_direct_convolution(digit_model, cpu, winograd_calls):
    inputs = torch.randn(2, 3, 32, 32)
    assert_near(digit_model.copy_to_device(cpu)(inputs), digit_model(inputs))
    assert not winograd_calls


def test_plain_mode_disables_the_swap(digit_model, cpu, monkeypatch):
    monkeypatch.setenv("SFDA_PLAIN", "1")
    assert list_layer_types(digit_model.copy_to_device(cpu)) == [nn.Conv2d] * 3
