import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from numerics import assert_near, dtypes, make_leaf_pair, move_to_device, seeds
from sfda.kernels import norm_passes
from sfda.kernels.batch_norm import batch_norm_reference, batch_norm_triton
from sfda.kernels.norm_passes import Epilogue

pytestmark = pytest.mark.triton

shapes = st.sampled_from([(4, 1, 3, 3), (9, 3), (2, 7, 5, 3), (3, 64, 10, 9), (2, 130, 3, 4), (2, 5, 11)])
epilogues = st.sampled_from(["none", "residual", (3, 2, 1), (2, 2, 0), (3, 1, 1), (2, 3, 0)])


def assert_matches_float64(device, shape, dtype, epilogue_spec, relu, training, output_indices):
    layer = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(shape[1], momentum=0.3).train(training)
    with torch.no_grad():
        layer.weight.normal_(), layer.bias.normal_(), layer.running_mean.normal_(30), layer.running_var.uniform_(1, 4)
    exact_layer, layer = copy.deepcopy(layer).double(), layer.to(device)
    epilogue = Epilogue(relu, epilogue_spec if isinstance(epilogue_spec, tuple) and len(shape) == 4 else None)
    x, exact_x = make_leaf_pair((30 + 2 * torch.randn(shape)).to(dtype), device)
    residual, exact_residual = (
        make_leaf_pair(torch.randn(shape).to(dtype), device) if epilogue_spec == "residual" else (None, None)
    )

    pair = batch_norm_triton(x, layer, residual, epilogue)
    exact_y, _ = batch_norm_reference(exact_x, exact_layer, exact_residual, epilogue)
    upstream = torch.randn(len(output_indices), *exact_y.shape).to(dtype)
    torch.autograd.backward([pair[index] for index in output_indices], move_to_device(device, *upstream))
    exact_y.backward(upstream.double().sum(0))

    assert pair[0].equal(pair[1])
    assert_near(pair[0], exact_y, dtype)
    assert_near(x.grad, exact_x.grad, dtype)
    if residual is not None:
        assert_near(residual.grad, exact_residual.grad, dtype)
    for actual, exact in zip(layer.parameters(), exact_layer.parameters(), strict=True):
        assert_near(actual.grad, exact.grad)
    for actual, exact in zip(layer.buffers(), exact_layer.buffers(), strict=True):
        assert_near(actual, exact)


@settings(max_examples=80)
@given(shapes, dtypes, epilogues, st.booleans(), st.booleans(), st.sampled_from([[0], [1], [0, 1]]), seeds)
def test_kernel_matches_float64(device, shape, dtype, epilogue_spec, relu, training, output_indices, seed):
    torch.manual_seed(seed)
    assert_matches_float64(device, shape, dtype, epilogue_spec, relu, training, output_indices)


@pytest.mark.parametrize("epilogue_spec", ["residual", (3, 2, 1)])
def test_kernel_matches_float64_with_several_tiles_per_program(device, epilogue_spec):
    torch.manual_seed(0)
    assert_matches_float64(
        device, (5, 8192 if device.type == "cuda" else 64, 9, 9), torch.float32, epilogue_spec, True, True, [0, 1]
    )


@pytest.fixture(autouse=True)
def small_program_limit(monkeypatch, device):
    """Give each program several tiles on inputs that are small enough for the interpreter."""
    if device.type == "cpu":
        monkeypatch.setattr(norm_passes.MAX_REDUCTION_PROGRAMS, "value", 4)


@pytest.mark.parametrize("training", [True, False])
def test_nan_propagates_through_relu_and_pooling(device, training):
    x = torch.randn(2, 1, 4, 4, device=device)
    x[0, 0, 0, 0] = torch.nan
    y, _ = batch_norm_triton(x, nn.BatchNorm2d(1).to(device).train(training), None, Epilogue(True, (3, 2, 1)))
    assert y[0, 0, 0, 0].isnan()


def test_constant_channel_outputs_the_bias(device):
    x, layer = torch.full((3, 2, 2, 2), 1e4, device=device, requires_grad=True), nn.BatchNorm2d(2).to(device)
    y, _ = batch_norm_triton(x, layer)
    y.sum().backward()
    assert (y == 0).all()
    assert x.grad.abs().max() < 1e-3
