"""The passes over activations that batch_norm.py and frozen_norm.py share.

    y     = pool(relu((x - mean) * scale + bias + residual))
    dL/dx = g * scale + intercept + slope * (x - mean),  where g (`norm_grad`) is the gradient of the norm's output

Activations are channels-last, so they are [rows, channels]. Sizes are run-time arguments, so that a whole network
shares a dozen compiled kernels. Reductions write partial sums per program, not atomics, and so are deterministic.

y is returned with an alias that shares its memory. Where two layers read y, one reads the alias, and the backward
kernel adds their gradients as it loads them. Autograd would need a separate pass for that addition.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda.kernels.triton_compat import tl, triton

MAX_REDUCTION_PROGRAMS = tl.constexpr(512)  # about four per SM of a large GPU
TILE_SIZE = 4096  # elements


class Epilogue(NamedTuple):
    """The operations that follow the norm and any residual add."""

    relu: bool = False
    pool: tuple[int, int, int] | None = None  # max pooling's window, stride and padding; never after an add


NO_EPILOGUE = Epilogue()


class Affine(NamedTuple):
    """Tensors of shape [channels]. Without `scale` and `bias`, a pass computes only sums and no y."""

    mean: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None


def apply_epilogue(y: Tensor, residual: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Add `residual` to `y` and apply `epilogue`, in PyTorch."""
    y = y if residual is None else y + residual
    y = y.relu() if epilogue.relu else y
    return F.max_pool2d(y, *epilogue.pool) if epilogue.pool else y


@triton.jit
def load_channels(ptr, columns, channel_count):
    return tl.load(ptr + columns, columns < channel_count, other=0.0).to(tl.float32)


@triton.jit
def _load_fp32(ptr, offsets, mask):
    return tl.load(ptr + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_output_grad(y_grad_ptr, alias_grad_ptr, offsets, mask):
    grad = _load_fp32(y_grad_ptr, offsets, mask)
    if alias_grad_ptr is not None:
        grad += _load_fp32(alias_grad_ptr, offsets, mask)
    return grad


@triton.jit
def _store_partial_sums(sums_ptr, first_terms, second_terms, columns, channel_count):
    ptrs = sums_ptr + tl.program_id(1) * 2 * channel_count + columns
    tl.store(ptrs, tl.sum(first_terms, 0, keep_dims=True), columns < channel_count)
    tl.store(ptrs + channel_count, tl.sum(second_terms, 0, keep_dims=True), columns < channel_count)


@triton.jit
def reduce_partial_sums(sums_ptr, program_count, columns, channel_count):
    """Return the two totals of partial sums [program_count, 2, channel_count]."""
    programs = tl.arange(0, MAX_REDUCTION_PROGRAMS)[:, None]
    ptrs = sums_ptr + programs * 2 * channel_count + columns[None, :]
    mask = (programs < program_count) & (columns < channel_count)[None, :]
    return tl.sum(tl.load(ptrs, mask, other=0.0), 0), tl.sum(tl.load(ptrs + channel_count, mask, other=0.0), 0)


@triton.jit(do_not_specialize=["row_count"])
def _norm_forward_kernel(
    x_ptr,
    mean_ptr,
    scale_ptr,
    bias_ptr,
    residual_ptr,
    y_ptr,
    sums_ptr,
    row_count,
    channel_count,
    RELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    columns = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    mean = load_channels(mean_ptr, columns, channel_count)
    if y_ptr is not None:
        scale, bias = load_channels(scale_ptr, columns, channel_count), load_channels(bias_ptr, columns, channel_count)
    total, squares = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32), tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
    row_start = tl.program_id(1) * BLOCK_ROWS
    while row_start < row_count:
        rows = row_start + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets, mask = rows.to(tl.int64) * channel_count + columns, (rows < row_count) & (columns < channel_count)
        centred = _load_fp32(x_ptr, offsets, mask) - mean
        if y_ptr is not None:
            y = centred * scale + bias
            if residual_ptr is not None:
                y += _load_fp32(residual_ptr, offsets, mask)
            if RELU:
                y = tl.where(y < 0, 0.0, y)
            tl.store(y_ptr + offsets, y, mask)
        if sums_ptr is not None:
            centred = tl.where(mask, centred, 0.0)
            total += centred
            squares += centred * centred
        row_start += tl.num_programs(1) * BLOCK_ROWS
    if sums_ptr is not None:
        _store_partial_sums(sums_ptr, total, squares, columns, channel_count)


@triton.jit(do_not_specialize=["row_count"])
def _norm_max_pool_forward_kernel(
    x_ptr,
    mean_ptr,
    scale_ptr,
    bias_ptr,
    y_ptr,
    selected_x_ptr,
    argmax_ptr,
    row_count,
    channel_count,
    RELU: tl.constexpr,
    POOL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    WINDOW: tl.constexpr = POOL[0]
    stride, padding, height, width, out_height, out_width = POOL[1], POOL[2], POOL[3], POOL[4], POOL[5], POOL[6]
    columns = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    mean, scale = load_channels(mean_ptr, columns, channel_count), load_channels(scale_ptr, columns, channel_count)
    row_start = tl.program_id(1) * BLOCK_ROWS
    while row_start < row_count:
        rows = row_start + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets, mask = rows.to(tl.int64) * channel_count + columns, (rows < row_count) & (columns < channel_count)
        image = rows // (out_height * out_width)
        top, left = rows // out_width % out_height * stride, rows % out_width * stride
        maximum = tl.full([BLOCK_ROWS, BLOCK_SIZE], float("-inf"), tl.float32)
        selected_x = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
        argmax = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.int32)
        for tap in tl.static_range(WINDOW * WINDOW):
            h, w = top + tap // WINDOW - padding, left + tap % WINDOW - padding
            tap_mask = mask & ((h >= 0) & (h < height) & (w >= 0) & (w < width))
            x = _load_fp32(x_ptr, ((image * height + h) * width + w).to(tl.int64) * channel_count + columns, tap_mask)
            scaled = (x - mean) * scale
            is_max = tap_mask & ((scaled > maximum) | (scaled != scaled))  # as in PyTorch: the first maximum, or a NaN
            maximum, selected_x = tl.where(is_max, scaled, maximum), tl.where(is_max, x, selected_x)
            argmax = tl.where(is_max, tap, argmax)
        y = maximum + load_channels(bias_ptr, columns, channel_count)
        if RELU:
            y = tl.where(y < 0, 0.0, y)
        tl.store(y_ptr + offsets, y, mask)
        if argmax_ptr is not None:
            tl.store(argmax_ptr + offsets, argmax, mask)
        if selected_x_ptr is not None:
            tl.store(selected_x_ptr + offsets, selected_x, mask)
        row_start += tl.num_programs(1) * BLOCK_ROWS


@triton.jit
def _unpool_grad(y_grad_ptr, alias_grad_ptr, argmax_ptr, rows, columns, channel_count, mask, POOL: tl.constexpr):
    """For each input, sum the gradients of the pooling windows whose maximum it is."""
    OVERLAP: tl.constexpr = (POOL[0] + POOL[1] - 1) // POOL[1]  # windows per axis that can contain one input
    window, stride, padding = POOL[0], POOL[1], POOL[2]
    height, width, out_height, out_width = POOL[3], POOL[4], POOL[5], POOL[6]
    image, h, w = rows // (height * width), rows // width % height + padding, rows % width + padding
    grad = tl.zeros(mask.shape, tl.float32)
    for window_index in tl.static_range(OVERLAP * OVERLAP):
        out_h, out_w = h // stride - window_index // OVERLAP, w // stride - window_index % OVERLAP
        tap_h, tap_w = h - out_h * stride, w - out_w * stride
        in_bounds = (out_h >= 0) & (out_h < out_height) & (out_w >= 0) & (out_w < out_width)
        window_mask = mask & (in_bounds & (tap_h < window) & (tap_w < window))
        offsets = ((image * out_height + out_h) * out_width + out_w).to(tl.int64) * channel_count + columns
        is_max = tl.load(argmax_ptr + offsets, window_mask, other=0) == tap_h * window + tap_w
        grad += tl.where(is_max, _load_output_grad(y_grad_ptr, alias_grad_ptr, offsets, window_mask), 0.0)
    return grad


@triton.jit(do_not_specialize=["row_count"])
def _norm_backward_kernel(
    x_ptr,
    mean_ptr,
    scale_ptr,
    bias_ptr,
    y_ptr,
    argmax_ptr,
    y_grad_ptr,
    alias_grad_ptr,
    grad_coefficients_ptr,
    coefficient_scale_ptr,
    norm_grad_ptr,
    sums_ptr,
    x_grad_ptr,
    row_count,
    channel_count,
    RELU: tl.constexpr,
    POOL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    columns = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    mean = load_channels(mean_ptr, columns, channel_count)
    if scale_ptr is not None:
        scale, bias = load_channels(scale_ptr, columns, channel_count), load_channels(bias_ptr, columns, channel_count)
    if x_grad_ptr is not None:
        intercept = load_channels(grad_coefficients_ptr, columns, channel_count)
        slope = load_channels(grad_coefficients_ptr + channel_count, columns, channel_count)
        if coefficient_scale_ptr is not None:
            intercept, slope = intercept * tl.load(coefficient_scale_ptr), slope * tl.load(coefficient_scale_ptr)
    total, products = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32), tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
    row_start = tl.program_id(1) * BLOCK_ROWS
    while row_start < row_count:
        rows = row_start + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets, mask = rows.to(tl.int64) * channel_count + columns, (rows < row_count) & (columns < channel_count)
        centred = _load_fp32(x_ptr, offsets, mask) - mean
        if argmax_ptr is None:
            grad = _load_output_grad(y_grad_ptr, alias_grad_ptr, offsets, mask)
        else:
            grad = _unpool_grad(y_grad_ptr, alias_grad_ptr, argmax_ptr, rows, columns, channel_count, mask, POOL)
        if RELU:  # without a residual, recomputing y is cheaper than loading it
            y = centred * scale + bias if y_ptr is None else _load_fp32(y_ptr, offsets, mask)
            grad = tl.where(y > 0, grad, 0.0)
        if norm_grad_ptr is not None:
            tl.store(norm_grad_ptr + offsets, grad, mask)
        if sums_ptr is not None:
            total += grad
            products += grad * centred
        if x_grad_ptr is not None:
            if scale_ptr is not None:
                grad *= scale
            tl.store(x_grad_ptr + offsets, grad + intercept + slope * centred, mask)
        row_start += tl.num_programs(1) * BLOCK_ROWS
    if sums_ptr is not None:
        _store_partial_sums(sums_ptr, total, products, columns, channel_count)


def as_channels_last(tensor: Tensor) -> Tensor:
    moved = tensor.movedim(1, -1)
    return tensor if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)


class _Tiling(NamedTuple):
    grid: tuple[int, int]
    shape: tuple[int, int]  # row count and channel count
    block: tuple[int, int]  # BLOCK_ROWS and BLOCK_SIZE
    sums: Tensor | None  # [programs, 2, channels]


def _plan_tiling(x: Tensor, with_sums: bool, tile_size: int = TILE_SIZE) -> _Tiling:
    channel_count = x.shape[1]
    row_count, block_size = x.numel() // channel_count, min(64, triton.next_power_of_2(channel_count))
    block_rows, block_count = tile_size // block_size, triton.cdiv(channel_count, block_size)
    # Several tiles per program amortise the loads of the per-channel values.
    max_programs = max(1, MAX_REDUCTION_PROGRAMS.value * (1 if with_sums else 8) // block_count)
    program_count = min(triton.cdiv(row_count, block_rows), max_programs)
    sums = x.new_empty((program_count, 2, channel_count), dtype=torch.float32) if with_sums else None
    return _Tiling((block_count, program_count), (row_count, channel_count), (block_rows, block_size), sums)


def _get_pool_geometry(x: Tensor, pool: tuple[int, int, int]) -> tuple[int, ...]:
    """Return the window, stride and padding, then the input's height and width, then the output's."""
    window, stride, padding = pool
    return (*pool, *x.shape[2:], *((side + 2 * padding - window) // stride + 1 for side in x.shape[2:]))


def launch_forward(
    x: Tensor,
    affine: Affine,
    y: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    with_sums: bool = False,
) -> Tensor | None:
    """Write `y` unless it is None. If `with_sums`, return the partial sums of x - mean and of its square."""
    grid, shape, block, sums = _plan_tiling(x, with_sums)
    residual = None if residual is None else as_channels_last(residual)
    _norm_forward_kernel[grid](x, *affine, residual, y, sums, *shape, relu, *block, num_warps=8)
    return sums


def launch_max_pool(
    x: Tensor, affine: Affine, epilogue: Epilogue, with_argmax: bool, with_selected_x: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return y and, for the backward pass, the index of each window's maximum and the value of `x` at that index."""
    assert epilogue.pool
    geometry = _get_pool_geometry(x, epilogue.pool)
    y = x.new_empty((len(x), *geometry[-2:], x.shape[1])).movedim(-1, 1)
    argmax = torch.empty_like(y, dtype=torch.int8) if with_argmax else None
    selected_x = torch.empty_like(y) if with_selected_x else None
    grid, shape, block, _ = _plan_tiling(y, False, TILE_SIZE // 2)
    _norm_max_pool_forward_kernel[grid](
        x, *affine, y, selected_x, argmax, *shape, epilogue.relu, geometry, *block, num_warps=8
    )
    return y, argmax, selected_x


class Upstream(NamedTuple):
    """The gradients of y and its alias, and the state needed to backpropagate them through the epilogue."""

    y_grad: Tensor
    alias_grad: Tensor | None = None
    epilogue: Epilogue = NO_EPILOGUE
    y: Tensor | None = None  # for a ReLU after a residual add
    argmax: Tensor | None = None  # for pooling


def launch_backward(
    x: Tensor,
    affine: Affine,
    upstream: Upstream,
    grad_coefficients: Tensor | None = None,
    coefficient_scale: Tensor | None = None,
    norm_grad: Tensor | None = None,
) -> Tensor:
    """Return dL/dx or, without `grad_coefficients`, the partial sums of g and g * (x - mean).

    `grad_coefficients` [2, channels] holds the intercepts and slopes, which the scalar `coefficient_scale` multiplies.
    g, which is also the residual's gradient, is written to `norm_grad` unless that is None.
    """
    y_grad, alias_grad, (relu, pool), y, argmax = upstream
    grid, shape, block, sums = _plan_tiling(x, grad_coefficients is None, TILE_SIZE // 2 if pool else TILE_SIZE)
    x_grad = None if grad_coefficients is None else torch.empty_like(x)
    y_grad, alias_grad = as_channels_last(y_grad), None if alias_grad is None else as_channels_last(alias_grad)
    inputs = (x, *affine, y, argmax, y_grad, alias_grad, grad_coefficients, coefficient_scale)
    geometry = pool and _get_pool_geometry(x, pool)
    _norm_backward_kernel[grid](*inputs, norm_grad, sums, x_grad, *shape, relu, geometry, *block, num_warps=8)
    result = sums if x_grad is None else x_grad
    assert result is not None
    return result
