"""`torch.roll` over height and width, fused with a cast. The shifts are a tensor, so that a CUDA graph can vary them.

The gradient is the inverse roll.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sfda.kernels.dispatch import dispatch
from sfda.kernels.triton_compat import tl, triton

BLOCK_SIZE = tl.constexpr(1024)

# Takes images [batch, channels, height, width], shifts [2] and the output dtype.
Roll = Callable[[Tensor, Tensor, torch.dtype], Tensor]


def _gather_rolled(images: Tensor, shifts: Tensor, dtype: torch.dtype) -> Tensor:
    axes = zip(images.shape[2:], shifts, strict=True)
    rows, columns = ((torch.arange(size, device=images.device) - shift) % size for size, shift in axes)
    pixels = images.permute(0, 2, 3, 1).index_select(1, rows)
    offsets = (columns[:, None] * images.shape[1] + torch.arange(images.shape[1], device=images.device)).flatten()
    rolled = pixels.flatten(2).gather(2, offsets.expand(*pixels.shape[:2], -1))
    return rolled.to(dtype).view(pixels.shape).permute(0, 3, 1, 2)


@triton.jit
def _roll_kernel(x_ptr, shifts_ptr, y_ptr, SHAPE: tl.constexpr):
    height, width, channel_count, stride = SHAPE[0], SHAPE[1], SHAPE[2], SHAPE[1] * SHAPE[2]
    image_start = tl.program_id(1).to(tl.int64) * (height * stride)
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    dy, dx = tl.load(shifts_ptr).to(tl.int32) % height, tl.load(shifts_ptr + 1).to(tl.int32) % width
    row, column = (offsets // stride + height - dy) % height, (offsets + stride - dx * channel_count) % stride
    x = tl.load(x_ptr + image_start + (row * stride + column), offsets < height * stride).to(tl.float32)
    tl.store(y_ptr + image_start + offsets, x, offsets < height * stride)


def _launch_roll(images: Tensor, shifts: Tensor, dtype: torch.dtype) -> Tensor:
    x = images.permute(0, 2, 3, 1).contiguous()
    y = torch.empty_like(x, dtype=dtype)
    _roll_kernel[triton.cdiv(x[0].numel(), BLOCK_SIZE.value), len(x)](x, shifts, y, tuple(x.shape[1:]))
    return y.permute(0, 3, 1, 2)


class _RollFunction(torch.autograd.Function):
    """Backpropagate by the inverse roll, since autograd's gradient of a gather would sort its indices."""

    @staticmethod
    def forward(ctx: Any, apply_roll: Roll, images: Tensor, shifts: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.apply_roll, ctx.dtype = apply_roll, images.dtype
        ctx.save_for_backward(shifts)
        return apply_roll(images, shifts, dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.apply_roll(grad_output, -ctx.saved_tensors[0], ctx.dtype), None, None


roll_reference: Roll = partial(_RollFunction.apply, _gather_rolled)
roll_triton: Roll = partial(_RollFunction.apply, _launch_roll)
roll = dispatch(roll_reference, roll_triton)
