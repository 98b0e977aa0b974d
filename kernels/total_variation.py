"""Total variation in DeepInversion's form: the L2 norm of the whole batch's differences, summed over four directions.

With n_d the norm in direction d, a pixel's gradient is the sum over d of (pixel - neighbour) / n_d for
its two neighbours along d. Where n_d is 0, as on a constant image, that term is 0.
"""

from typing import Any, cast

import torch
from torch import Tensor

from sfda.kernels.dispatch import dispatch
from sfda.kernels.triton_compat import tl, triton

BLOCK_SIZE = tl.constexpr(1024)
BLOCKS_PER_PROGRAM = tl.constexpr(8)  # reduces the number of atomic additions


def total_variation_reference(images: Tensor) -> Tensor:
    """Return the total variation of `images` [batch, channels, height, width]."""
    x = images.to(torch.promote_types(images.dtype, torch.float32))
    return torch.stack([torch.linalg.vector_norm(pixel - neighbour) for pixel, neighbour in _get_pairs(x)]).sum()


def _get_pairs(x: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return views of the pixels of `x` and of their neighbours, for each direction."""
    return [
        (x[..., :, 1:], x[..., :, :-1]),
        (x[..., 1:, :-1], x[..., :-1, 1:]),
        (x[..., 1:, :], x[..., :-1, :]),
        (x[..., 1:, 1:], x[..., :-1, :-1]),
    ]


class _FallbackFunction(torch.autograd.Function):
    """Accumulate the gradient in place, where autograd would allocate a zero-filled image for each slice."""

    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        x = images.float()
        total, ctx.grad = x.new_zeros(()), torch.zeros_like(x)
        for (pixel, neighbour), (pixel_grad, neighbour_grad) in zip(_get_pairs(x), _get_pairs(ctx.grad), strict=True):
            difference = pixel - neighbour
            norm = torch.linalg.vector_norm(difference)
            total += norm
            difference /= norm.where(norm > 0, 1)
            pixel_grad += difference
            neighbour_grad -= difference
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output * cast(Tensor, ctx.grad)


def total_variation_fallback(images: Tensor) -> Tensor:
    return cast(Tensor, _FallbackFunction.apply(images))


@triton.jit
def _subtract_neighbour(x_ptr, offsets, x, mask, DIRECTION: tl.constexpr, SIGN: tl.constexpr, SHAPE: tl.constexpr):
    """Return `x` minus its next (`SIGN` 1) or previous (-1) neighbour along `DIRECTION`, or 0 where it has none."""
    pixel_stride, row_stride, image_size = SHAPE[0], SHAPE[0] * SHAPE[2], SHAPE[0] * SHAPE[1] * SHAPE[2]
    dy: tl.constexpr = SIGN * (0 if DIRECTION == 0 else 1)
    dx: tl.constexpr = SIGN * (1 if DIRECTION == 0 else DIRECTION - 2)
    in_bounds = mask
    if dy != 0:
        in_bounds &= offsets < image_size - row_stride if dy > 0 else offsets >= row_stride
    if dx != 0:
        column = offsets % row_stride
        in_bounds &= column < row_stride - pixel_stride if dx > 0 else column >= pixel_stride
    neighbour = tl.load(x_ptr + offsets + (dy * row_stride + dx * pixel_stride), in_bounds, other=x)
    return x - neighbour.to(tl.float32)


# Neighbours are misaligned, so their loads are scalar. Those are fastest if adjacent threads load adjacent values.
@triton.jit(do_not_specialize_on_alignment=["x_ptr"])
def _total_variation_forward_kernel(x_ptr, sums_ptr, SHAPE: tl.constexpr):
    image_size = SHAPE[0] * SHAPE[1] * SHAPE[2]
    x_ptr += tl.program_id(1).to(tl.int64) * image_size
    directions = tl.arange(0, 4)[:, None]
    squares = tl.zeros([4, BLOCK_SIZE], tl.float32)
    for block in range(BLOCKS_PER_PROGRAM):
        offsets = (tl.program_id(0) * BLOCKS_PER_PROGRAM + block) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        x = tl.load(x_ptr + offsets, offsets < image_size, other=0.0).to(tl.float32)
        for direction in tl.static_range(4):
            difference = _subtract_neighbour(x_ptr, offsets, x, offsets < image_size, direction, 1, SHAPE)
            squares += tl.where(directions == direction, (difference * difference)[None, :], 0.0)
    tl.atomic_add(sums_ptr + tl.arange(0, 4), tl.sum(squares, 1), sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["x_ptr", "x_grad_ptr"])
def _total_variation_backward_kernel(x_ptr, norms_ptr, grad_output_ptr, x_grad_ptr, SHAPE: tl.constexpr):
    image_size = SHAPE[0] * SHAPE[1] * SHAPE[2]
    image_start = tl.program_id(1).to(tl.int64) * image_size
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x = tl.load(x_ptr + image_start + offsets, offsets < image_size, other=0.0).to(tl.float32)
    grad = tl.zeros([BLOCK_SIZE], tl.float32)
    for direction in tl.static_range(4):
        norm = tl.load(norms_ptr + direction)
        minus_next = _subtract_neighbour(x_ptr + image_start, offsets, x, offsets < image_size, direction, 1, SHAPE)
        minus_prev = _subtract_neighbour(x_ptr + image_start, offsets, x, offsets < image_size, direction, -1, SHAPE)
        grad += (minus_next + minus_prev) * (1 / tl.where(norm > 0, norm, float("inf")))
    tl.store(x_grad_ptr + image_start + offsets, grad * tl.load(grad_output_ptr), offsets < image_size)


class _TotalVariationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        sums = images.new_zeros(4, dtype=torch.float32)
        grid = (triton.cdiv(images[0].numel(), BLOCK_SIZE.value * BLOCKS_PER_PROGRAM.value), len(images))
        _total_variation_forward_kernel[grid](images, sums, tuple(images.shape[1:]))
        norms = sums.sqrt()
        ctx.save_for_backward(images, norms)
        return norms.sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        images, norms = ctx.saved_tensors
        images_grad = torch.empty_like(images)
        grid = (triton.cdiv(images[0].numel(), BLOCK_SIZE.value), len(images))
        _total_variation_backward_kernel[grid](images, norms, grad_output, images_grad, tuple(images.shape[1:]))
        return images_grad


def total_variation_triton(images: Tensor) -> Tensor:
    return cast(Tensor, _TotalVariationFunction.apply(images))


total_variation = dispatch(total_variation_reference, total_variation_triton, without_triton=total_variation_fallback)
