"""Rearrangement of 3 channels, zero-padded, into 2 x 2 blocks with 16 channels. The gradient is the reverse copy."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda.kernels.dispatch import dispatch
from sfda.kernels.triton_compat import tl, triton

BLOCK_SIZE = tl.constexpr(128)


def space_to_depth_reference(x: Tensor, padding: int) -> Tensor:
    """Convert `x` [n, 3, h, w] to channels-last [n, 16, ceil(h / 2) + padding, ceil(w / 2) + padding]."""
    batch_size, _, height, width = x.shape
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 1, padding, padding + width % 2, padding, padding + height % 2))
    out_height, out_width = padded.shape[1] // 2, padded.shape[2] // 2
    blocks = padded.reshape(batch_size, out_height, 2, out_width, 8).transpose(2, 3)
    return blocks.reshape(batch_size, out_height, out_width, 16).permute(0, 3, 1, 2)


@triton.jit(do_not_specialize=["block_count"])
def _space_to_depth_kernel(x_ptr, y_ptr, block_count, SHAPE: tl.constexpr, REVERSE: tl.constexpr):
    height, width, out_height, out_width, padding = SHAPE[0], SHAPE[1], SHAPE[2], SHAPE[3], SHAPE[4]
    block, depth = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None], tl.arange(0, 16)[None, :]
    row = block // out_width % out_height * 2 + depth // 8 - padding
    column = block % out_width * 2 + depth // 4 % 2 - padding
    x_mask = (block < block_count) & (row >= 0) & (row < height) & (column >= 0) & (column < width) & (depth % 4 < 3)
    image_ptrs = x_ptr + (block // (out_height * out_width)).to(tl.int64) * (height * width * 3)
    x_ptrs, y_ptrs = image_ptrs + ((row * width + column) * 3 + depth % 4), y_ptr + block.to(tl.int64) * 16 + depth
    if REVERSE:
        tl.store(x_ptrs, tl.load(y_ptrs, block < block_count), x_mask)
    else:
        tl.store(y_ptrs, tl.load(x_ptrs, x_mask, other=0.0), block < block_count)


def _launch_copy(x: Tensor, y: Tensor, padding: int, reverse: bool) -> None:
    block_count, shape = y.numel() // 16, (*x.shape[1:3], *y.shape[1:3], padding)
    _space_to_depth_kernel[triton.cdiv(block_count, BLOCK_SIZE.value),](x, y, block_count, shape, reverse)


class _SpaceToDepthFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: int) -> Tensor:
        x = x.permute(0, 2, 3, 1).contiguous()
        ctx.input_shape, ctx.padding = x.shape, padding
        y = x.new_empty((len(x), *((side + 1) // 2 + padding for side in x.shape[1:3]), 16))
        _launch_copy(x, y, padding, reverse=False)
        return y.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        x_grad = grad_output.new_empty(ctx.input_shape)
        _launch_copy(x_grad, grad_output.permute(0, 2, 3, 1).contiguous(), ctx.padding, reverse=True)
        return x_grad.permute(0, 3, 1, 2), None


def space_to_depth_triton(x: Tensor, padding: int) -> Tensor:
    return cast(Tensor, _SpaceToDepthFunction.apply(x, padding))


space_to_depth = dispatch(space_to_depth_reference, space_to_depth_triton)
