"""Frozen BatchNorm, fused with the residual add, ReLU and max pooling after it, and the penalty on its statistics.

    penalty = |m| + |v - variance|,  where m and v are the per-channel batch mean and biased variance of x - mean

The forward pass reads x once for y and the penalty. With n values per channel, the penalty's gradient is affine in x,

    d penalty / dx = (m / |m| + 2 (v - variance) / |v - variance| * (x - mean - m)) / n,

so the backward pass adds it to the gradient that it already writes.

The norm is applied here and not folded into the convolution's weights: the statistics of x cannot be
recovered from a folded output where a channel's scale is near 0, as it is in ImageNet ResNets.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sfda.kernels import norm_passes
from sfda.kernels.dispatch import dispatch
from sfda.kernels.norm_passes import NO_EPILOGUE, Affine, Epilogue, Upstream, apply_epilogue, load_channels
from sfda.kernels.triton_compat import tl, triton


class FrozenNormState(NamedTuple):
    """fp32 tensors of shape [channels]. Without `scale` and `bias`, y is x and only the penalty is computed."""

    mean: Tensor
    variance: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None


def frozen_norm_reference(
    x: Tensor, norm: FrozenNormState, residual: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, its alias and the penalty for `x` [batch, channels, ...]."""
    centred = x.movedim(1, -1) - norm.mean
    rows = centred.flatten(0, -2)
    mean = rows.mean(0)
    variance = (rows - mean).square().mean(0)
    penalty = torch.linalg.vector_norm(mean) + torch.linalg.vector_norm(variance - norm.variance)
    if norm.scale is None or norm.bias is None:
        return x, x, penalty
    y = apply_epilogue(torch.addcmul(norm.bias, centred, norm.scale).movedim(-1, 1), residual, epilogue).to(x.dtype)
    return y, y, penalty


def frozen_norm_fallback(
    x: Tensor, norm: FrozenNormState, residual: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE
) -> tuple[Tensor, Tensor, Tensor]:
    """Run without Triton on PyTorch's BatchNorm kernels, which read bf16 where the reference makes fp32 copies."""
    mean, variance = _MomentsFunction.apply(x)
    penalty = torch.linalg.vector_norm(mean - norm.mean) + torch.linalg.vector_norm(variance - norm.variance)
    if norm.scale is None or norm.bias is None:
        return x, x, penalty
    y = apply_epilogue(_AffineFunction.apply(x, norm.mean, norm.scale, norm.bias), residual, epilogue).to(x.dtype)
    return y, y, penalty


def _apply_affine(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """Return (x - mean) * scale + bias, per channel."""
    return torch.native_batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0, 0)[0]


class _AffineFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        ctx.scale = scale
        return _apply_affine(x, mean, scale, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return _apply_affine(grad_output, torch.zeros_like(ctx.scale), ctx.scale, None), None, None, None


class _MomentsFunction(torch.autograd.Function):
    """Compute each channel's mean and biased variance in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        running_stats = x.new_zeros((2, x.shape[1]), dtype=torch.float32)  # unused, but they set the results' dtype
        mean, variance = torch.batch_norm_update_stats(x, running_stats[0], running_stats[1], 0)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> Tensor:
        (x, mean), (mean_grad, variance_grad) = ctx.saved_tensors, output_grads
        inverse_n = x.shape[1] / x.numel()
        return _apply_affine(x, mean, 2 * inverse_n * variance_grad, inverse_n * mean_grad)


@triton.jit
def _frozen_norm_penalty_kernel(
    sums_ptr, variance_ptr, penalty_ptr, grad_coefficients_ptr, inverse_n, channel_count, BLOCK_SIZE: tl.constexpr
):
    """Write the penalty, and the intercept and slope of its gradient in x - mean. `inverse_n` is 1 / n."""
    columns = tl.arange(0, BLOCK_SIZE)
    m = load_channels(sums_ptr, columns, channel_count) * inverse_n
    v = load_channels(sums_ptr + channel_count, columns, channel_count) * inverse_n - m * m
    v_error = v - load_channels(variance_ptr, columns, channel_count)
    m_norm, v_error_norm = tl.sqrt(tl.sum(m * m)), tl.sqrt(tl.sum(v_error * v_error))
    tl.store(penalty_ptr, m_norm + v_error_norm)
    slope = 2 * inverse_n * v_error / tl.where(v_error_norm > 0, v_error_norm, 1.0)
    intercept = inverse_n * m / tl.where(m_norm > 0, m_norm, 1.0) - slope * m
    tl.store(grad_coefficients_ptr + columns, intercept, columns < channel_count)
    tl.store(grad_coefficients_ptr + channel_count + columns, slope, columns < channel_count)


class _FrozenNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm: FrozenNormState, residual: Tensor | None, epilogue: Epilogue
    ) -> tuple[Tensor, ...]:
        x_nhwc, affine = norm_passes.as_channels_last(x), Affine(norm.mean, norm.scale, norm.bias)
        y, argmax = None if norm.scale is None or epilogue.pool else torch.empty_like(x_nhwc), None
        sums = norm_passes.launch_forward(x_nhwc, affine, y, residual, epilogue.relu, with_sums=True)
        if epilogue.pool:
            y, argmax, _ = norm_passes.launch_max_pool(x_nhwc, affine, epilogue, True, with_selected_x=False)
        assert sums is not None
        channel_count = x.shape[1]
        penalty, grad_coefficients = sums.new_empty(()), sums.new_empty((2, channel_count))
        block_size = max(512, triton.next_power_of_2(channel_count))
        _frozen_norm_penalty_kernel[1,](
            sums.sum(0), norm.variance, penalty, grad_coefficients, channel_count / x.numel(), channel_count, block_size
        )
        ctx.set_materialize_grads(False)
        ctx.affine, ctx.epilogue, ctx.has_residual = affine, epilogue, residual is not None
        ctx.save_for_backward(x_nhwc, y if epilogue.relu and ctx.has_residual else None, argmax, grad_coefficients)
        y = x if y is None else y
        ctx.output_shape = y.shape
        return y, y.detach(), penalty

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, y, argmax, grad_coefficients = ctx.saved_tensors
        grads = [grad for grad in output_grads[:2] if grad is not None] or [x.new_zeros(ctx.output_shape)]
        upstream = Upstream(grads[0], grads[1] if len(grads) > 1 else None, ctx.epilogue, y, argmax)
        penalty_grad = grad_coefficients.new_zeros(()) if output_grads[2] is None else output_grads[2]
        residual_grad = torch.empty_like(x) if ctx.has_residual else None
        x_grad = norm_passes.launch_backward(x, ctx.affine, upstream, grad_coefficients, penalty_grad, residual_grad)
        return x_grad, None, residual_grad, None


def frozen_norm_triton(
    x: Tensor, norm: FrozenNormState, residual: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE
) -> tuple[Tensor, Tensor, Tensor]:
    return cast(tuple[Tensor, Tensor, Tensor], _FrozenNormFunction.apply(x, norm, residual, epilogue))


frozen_norm = dispatch(frozen_norm_reference, frozen_norm_triton, without_triton=frozen_norm_fallback)
