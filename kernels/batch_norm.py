"""BatchNorm in training or evaluation mode, fused with the residual add, ReLU and max pooling after it.

With n values per channel, rstd = 1 / sqrt(variance + eps), scale = weight * rstd and g as in norm_passes.py,

    dL/dbias = sum(g),   dL/dweight = rstd * sum(g * (x - mean)),
    dL/dx    = scale * (g - (dL/dbias + rstd * dL/dweight * (x - mean)) / n).

Each direction runs a reduction pass, a small kernel that turns the sums into per-channel values, and an elementwise
pass. The norm's output before the epilogue is never stored.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sfda.kernels import norm_passes
from sfda.kernels.dispatch import dispatch
from sfda.kernels.norm_passes import NO_EPILOGUE, Affine, Epilogue, Upstream, load_channels, reduce_partial_sums
from sfda.kernels.triton_compat import tl, triton

BLOCK_SIZE = tl.constexpr(8)  # channels per program of the per-channel kernels


def batch_norm_reference(
    x: Tensor, layer: _BatchNorm, residual: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE
) -> tuple[Tensor, Tensor]:
    """Return y and its alias. `layer` must have affine parameters, running statistics and a momentum."""
    y = norm_passes.apply_epilogue(_BatchNorm.forward(layer, x), residual, epilogue)
    return y, y


@triton.jit(do_not_specialize=["program_count", "row_count"])
def _batch_norm_statistics_kernel(
    x_ptr,
    sums_ptr,
    weight_ptr,
    running_mean_ptr,
    running_variance_ptr,
    batch_count_ptr,
    stats_ptr,
    program_count,
    row_count,
    channel_count,
    momentum,
    eps,
):
    """Write mean, scale and rstd to `stats_ptr`: from the batch's sums, or without them the running statistics."""
    columns = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < channel_count
    mean = load_channels(running_mean_ptr, columns, channel_count)
    variance = load_channels(running_variance_ptr, columns, channel_count)
    if sums_ptr is not None:
        total, squares = reduce_partial_sums(sums_ptr, program_count, columns, channel_count)
        shifted_mean = total / row_count
        batch_mean = load_channels(x_ptr, columns, channel_count) + shifted_mean
        batch_variance = squares / row_count - shifted_mean * shifted_mean
        batch_variance = tl.where(batch_variance < 0, 0.0, batch_variance)
        unbiased_variance = batch_variance * row_count / tl.maximum(row_count - 1, 1)
        tl.debug_barrier()  # several threads load each running statistic, and all must do so before the store
        tl.store(running_mean_ptr + columns, (1 - momentum) * mean + momentum * batch_mean, mask)
        tl.store(running_variance_ptr + columns, (1 - momentum) * variance + momentum * unbiased_variance, mask)
        tl.atomic_add(batch_count_ptr, 1, tl.program_id(0) == 0, sem="relaxed")
        mean, variance = batch_mean, batch_variance
    rstd = 1 / tl.sqrt(variance + eps)
    tl.store(stats_ptr + columns, mean, mask)
    tl.store(stats_ptr + channel_count + columns, load_channels(weight_ptr, columns, channel_count) * rstd, mask)
    tl.store(stats_ptr + 2 * channel_count + columns, rstd, mask)


@triton.jit(do_not_specialize=["program_count"])
def _batch_norm_channel_grad_kernel(
    sums_ptr, stats_ptr, weight_grad_ptr, bias_grad_ptr, grad_coefficients_ptr, program_count, channel_count, inverse_n
):
    """Write the parameter gradients and dL/dx's coefficients. `inverse_n` is 1 / n, or 0 with running statistics."""
    columns = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < channel_count
    total, products = reduce_partial_sums(sums_ptr, program_count, columns, channel_count)
    scale = load_channels(stats_ptr + channel_count, columns, channel_count)
    rstd = load_channels(stats_ptr + 2 * channel_count, columns, channel_count)
    tl.store(bias_grad_ptr + columns, total, mask)
    tl.store(weight_grad_ptr + columns, rstd * products, mask)
    tl.store(grad_coefficients_ptr + columns, -inverse_n * scale * total, mask)
    tl.store(grad_coefficients_ptr + channel_count + columns, -inverse_n * scale * rstd * rstd * products, mask)


class _BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        layer: _BatchNorm,
        epilogue: Epilogue,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        x, channel_count = norm_passes.as_channels_last(x), x.shape[1]
        row_count, stats = x.numel() // channel_count, weight.new_empty((3, channel_count), dtype=torch.float32)
        # `Affine(x)` centres on the first row of x, which avoids cancellation in the sum of squares.
        sums = norm_passes.launch_forward(x, Affine(x), with_sums=True) if layer.training else None
        buffers = (layer.running_mean, layer.running_var, layer.num_batches_tracked)
        program_count, momentum = 0 if sums is None else len(sums), float(layer.momentum or 0)
        _batch_norm_statistics_kernel[triton.cdiv(channel_count, BLOCK_SIZE.value),](
            x, sums, weight, *buffers, stats, program_count, row_count, channel_count, momentum, float(layer.eps)
        )
        affine, argmax, selected_x = Affine(stats[0], stats[1], bias), None, None
        if epilogue.pool:
            y, argmax, selected_x = norm_passes.launch_max_pool(x, affine, epilogue, needs_grad, needs_grad)
        else:
            y = torch.empty_like(x)
            norm_passes.launch_forward(x, affine, y, residual, epilogue.relu)
        ctx.set_materialize_grads(False)
        ctx.epilogue, ctx.has_residual, ctx.inverse_n = epilogue, residual is not None, layer.training / row_count
        ctx.save_for_backward(x, stats, bias, y if epilogue.relu and ctx.has_residual else None, argmax, selected_x)
        return y, y.detach()

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, stats, bias, y, argmax, selected_x), (relu, pool) = ctx.saved_tensors, ctx.epilogue
        grads = [grad for grad in output_grads if grad is not None]
        if not grads:
            return (None,) * 7
        affine, channel_count = Affine(stats[0], stats[1], bias), x.shape[1]

        # g is 0 at every input that pooling did not select, so the sums need only the selected inputs.
        reduction_input = x if selected_x is None else selected_x
        norm_grad = torch.empty_like(reduction_input) if ctx.has_residual or len(grads) > 1 else None
        upstream = Upstream(grads[0], grads[1] if len(grads) > 1 else None, Epilogue(relu), y)
        sums = norm_passes.launch_backward(reduction_input, affine, upstream, norm_grad=norm_grad)

        weight_grad, bias_grad, grad_coefficients = map(torch.empty_like, (bias, bias, stats))
        _batch_norm_channel_grad_kernel[triton.cdiv(channel_count, BLOCK_SIZE.value),](
            sums, stats, weight_grad, bias_grad, grad_coefficients, len(sums), channel_count, ctx.inverse_n
        )
        remaining_epilogue = Epilogue(relu and norm_grad is None, pool)  # norm_grad already includes the ReLU
        upstream = Upstream(grads[0] if norm_grad is None else norm_grad, None, remaining_epilogue, None, argmax)
        x_grad = norm_passes.launch_backward(x, affine, upstream, grad_coefficients)
        return x_grad, weight_grad, bias_grad, norm_grad if ctx.has_residual else None, None, None, None


def batch_norm_triton(
    x: Tensor, layer: _BatchNorm, residual: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE
) -> tuple[Tensor, Tensor]:
    outputs = _BatchNormFunction.apply(x, layer.weight, layer.bias, residual, layer, epilogue, torch.is_grad_enabled())
    return cast(tuple[Tensor, Tensor], outputs)


batch_norm = dispatch(batch_norm_reference, batch_norm_triton)
