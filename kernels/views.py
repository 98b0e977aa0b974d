"""Network inputs from stored uint8 images: gather, blur, crop and affine warp, colour transform, normalise.

Each view of each sample has a transform of `TRANSFORM_SIZE` floats, in the layout of `pack_transforms`.
Sampling is bilinear, with replicated border pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda.kernels.dispatch import dispatch
from sfda.kernels.triton_compat import tl, triton

TRANSFORM_SIZE = tl.constexpr(18)
GRID_SIZE = tl.constexpr(8)  # an image's mean intensity is estimated from GRID_SIZE x GRID_SIZE pixels
BLOCK_SIZE = tl.constexpr(512)


class TransformSteps(NamedTuple):
    """The steps that at least one transform uses. The reference skips the others; they cost the kernel nothing."""

    warp: bool = True  # any geometry but the centre crop
    blur: bool = True
    colour: bool = True


ALL_STEPS = TransformSteps()


def pack_transforms(
    affine: Tensor, blur: Tensor, colour: Tensor, contrast_offset: Tensor, invert_offset: Tensor
) -> Tensor:
    """Concatenate the arguments into transforms [..., TRANSFORM_SIZE].

    `affine` [..., 2, 3] maps an output pixel's (x, y, 1) to pixel coordinates in the stored image.
    `blur` [...] is the outer weight w of the separable filter (w, 1 - 2w, w).
    `colour` [..., 3, 3] multiplies RGB.
    `contrast_offset` [...] times the image's mean intensity is then added, and so is `invert_offset` [...].
    """
    offsets = [contrast_offset[..., None], invert_offset[..., None]]
    return torch.cat([affine.flatten(-2), blur[..., None], colour.flatten(-2), *offsets], -1)


def make_views_reference(
    pixels: Tensor,
    indices: Tensor,
    transforms: Tensor,
    shape: tuple[int, int],
    mean: Sequence[float],
    std: Sequence[float],
    dtype: torch.dtype,
    steps: TransformSteps = ALL_STEPS,
) -> Tensor:
    """Return views [views, batch, 3, *shape] of `pixels[indices]`, each channels-last.

    `pixels` is [images, height, width, 3], `indices` is [batch] and `transforms` is [views, batch, TRANSFORM_SIZE].
    """
    view_count, batch_size, _ = transforms.shape
    height, width = pixels.shape[1:3]
    affine, blur, colour, contrast_offset, invert_offset = transforms.flatten(0, 1).split([6, 1, 9, 1, 1], 1)
    images = originals = pixels.index_select(0, indices.repeat(view_count)).permute(0, 3, 1, 2)
    if any(steps):
        images = images.to(transforms.dtype, memory_format=torch.contiguous_format)

    if steps.blur:
        weight = 2 * blur.view(-1, 1, 1, 1)
        images = F.pad(images, (1, 1, 1, 1), mode="replicate")
        images = images[..., 1:-1].lerp(images[..., :-2].lerp(images[..., 2:], 0.5), weight)
        images = images[..., 1:-1, :].lerp(images[..., :-2, :].lerp(images[..., 2:, :], 0.5), weight)

    if steps.warp:
        coordinates = [torch.arange(side, device=pixels.device, dtype=transforms.dtype) for side in shape]
        y, x = torch.meshgrid(coordinates, indexing="ij")
        positions = torch.stack([x, y, torch.ones_like(x)]).flatten(1)
        x_coefficients, y_coefficients = affine.view(-1, 2, 3).unbind(1)
        normalised_affine = torch.stack([x_coefficients * (2 / width), y_coefficients * (2 / height)], 1)
        for axis, side in enumerate((width, height)):
            normalised_affine[:, axis, 2] += 1 / side - 1
        grid = (normalised_affine @ positions).view(-1, 2, *shape).permute(0, 2, 3, 1)
        images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    else:
        top, left = round((height - shape[0]) / 2), round((width - shape[1]) / 2)
        images = images[:, :, top : top + shape[0], left : left + shape[1]]

    if steps.colour:
        centres, denominator = 2 * torch.arange(GRID_SIZE.value, device=pixels.device) + 1, 2 * GRID_SIZE.value
        samples = originals[:, :, centres[:, None] * height // denominator, centres * width // denominator]
        intensity = samples.mean((1, 2, 3), dtype=transforms.dtype)
        colour_offset = contrast_offset * intensity[:, None] + 255 * invert_offset
        images = torch.baddbmm(colour_offset[..., None], colour.view(-1, 3, 3), images.flatten(2))
        images = images.clamp_(0, 255).unflatten(2, shape)

    # Normalise whole rows, since a CPU is slow along an innermost axis of size 3.
    rows = images.permute(0, 2, 3, 1).to(transforms.dtype, memory_format=torch.contiguous_format).flatten(2)
    row_mean, row_std = (
        torch.stack([rows.new_full(shape[1:], 255 * value) for value in values], 1).flatten() for values in (mean, std)
    )
    return rows.sub_(row_mean).div_(row_std).to(dtype).view(view_count, batch_size, *shape, 3).permute(0, 1, 4, 2, 3)


@triton.jit
def _compute_tap_weight(TAP: tl.constexpr, fraction, blur):
    """Return the combined blur and linear interpolation weight of the pixel at offset `TAP` (-1, 0, 1 or 2)."""
    if TAP == -1:
        weight = (1 - fraction) * blur
    elif TAP == 0:
        weight = (1 - fraction) * (1 - 2 * blur) + fraction * blur
    elif TAP == 1:
        weight = (1 - fraction) * blur + fraction * (1 - 2 * blur)
    else:
        weight = fraction * blur
    return weight


@triton.jit
def _sample_rgb(image_ptr, x, y, blur, INPUT_SHAPE: tl.constexpr, BLUR_RADIUS: tl.constexpr):
    """Interpolate red, green and blue at (`x`, `y`) from 2 x 2 pixels, or from 4 x 4 if `BLUR_RADIUS` is 1."""
    left, top = x.to(tl.int32), y.to(tl.int32)
    red, green, blue = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
    for dy in tl.static_range(-BLUR_RADIUS, BLUR_RADIUS + 2):
        row_start = tl.minimum(tl.maximum(top + dy, 0), INPUT_SHAPE[0] - 1) * INPUT_SHAPE[1]
        row_weight = _compute_tap_weight(dy, y - top, blur)
        for dx in tl.static_range(-BLUR_RADIUS, BLUR_RADIUS + 2):
            pixel_ptrs = image_ptr + (row_start + tl.minimum(tl.maximum(left + dx, 0), INPUT_SHAPE[1] - 1)) * 3
            weight = row_weight * _compute_tap_weight(dx, x - left, blur)
            red += weight * tl.load(pixel_ptrs).to(tl.float32)
            green += weight * tl.load(pixel_ptrs + 1).to(tl.float32)
            blue += weight * tl.load(pixel_ptrs + 2).to(tl.float32)
    return red, green, blue


@triton.jit
def _make_views_kernel(
    pixels_ptr, indices_ptr, transforms_ptr, out_ptr, mean, std, INPUT_SHAPE: tl.constexpr, OUTPUT_SHAPE: tl.constexpr
):
    height, width, output_area = INPUT_SHAPE[0], INPUT_SHAPE[1], OUTPUT_SHAPE[0] * OUTPUT_SHAPE[1]
    sample = tl.program_id(1)
    view = (tl.program_id(2) * tl.num_programs(1) + sample).to(tl.int64)
    image_ptr = pixels_ptr + tl.load(indices_ptr + sample).to(tl.int64) * (height * width * 3)
    transform_ptr = transforms_ptr + view * TRANSFORM_SIZE

    positions = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    column, row = (positions % OUTPUT_SHAPE[1]).to(tl.float32), (positions // OUTPUT_SHAPE[1]).to(tl.float32)
    x = tl.load(transform_ptr) * column + tl.load(transform_ptr + 1) * row + tl.load(transform_ptr + 2)
    y = tl.load(transform_ptr + 3) * column + tl.load(transform_ptr + 4) * row + tl.load(transform_ptr + 5)
    x, y = tl.minimum(tl.maximum(x, 0.0), width - 1.0), tl.minimum(tl.maximum(y, 0.0), height - 1.0)
    blur = tl.load(transform_ptr + 6)
    if blur > 0:
        red, green, blue = _sample_rgb(image_ptr, x, y, blur, INPUT_SHAPE, 1)
    else:
        red, green, blue = _sample_rgb(image_ptr, x, y, blur, INPUT_SHAPE, 0)

    centres = 2 * tl.arange(0, GRID_SIZE) + 1
    grid_offsets = centres[:, None] * height // (2 * GRID_SIZE) * width + centres[None, :] * width // (2 * GRID_SIZE)
    ptrs = image_ptr + grid_offsets * 3
    intensity = tl.load(ptrs).to(tl.float32) + tl.load(ptrs + 1).to(tl.float32) + tl.load(ptrs + 2).to(tl.float32)
    contrast_offset = tl.load(transform_ptr + 16) * tl.sum(intensity) / (3 * GRID_SIZE * GRID_SIZE)
    offset = contrast_offset + 255 * tl.load(transform_ptr + 17)

    for channel in tl.static_range(3):
        colour_ptr = transform_ptr + 7 + 3 * channel
        value = tl.load(colour_ptr) * red + tl.load(colour_ptr + 1) * green + tl.load(colour_ptr + 2) * blue + offset
        value = (tl.minimum(tl.maximum(value / 255, 0.0), 1.0) - mean[channel]) / std[channel]
        tl.store(out_ptr + (view * output_area + positions) * 3 + channel, value, positions < output_area)


def make_views_triton(
    pixels: Tensor,
    indices: Tensor,
    transforms: Tensor,
    shape: tuple[int, int],
    mean: Sequence[float],
    std: Sequence[float],
    dtype: torch.dtype,
    steps: TransformSteps = ALL_STEPS,
) -> Tensor:
    view_count, batch_size, _ = transforms.shape
    views = pixels.new_empty((view_count, batch_size, *shape, 3), dtype=dtype)
    inputs = (tensor.contiguous() for tensor in (pixels, indices, transforms))
    _make_views_kernel[triton.cdiv(shape[0] * shape[1], BLOCK_SIZE.value), batch_size, view_count](
        *inputs, views, tuple(map(float, mean)), tuple(map(float, std)), tuple(pixels.shape[1:3]), shape
    )
    return views.permute(0, 1, 4, 2, 3)


make_views = dispatch(make_views_reference, make_views_triton)
