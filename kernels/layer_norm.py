"""LayerNorm for inference, fused with the layer scale and the residual add before it.

    total = residual + x * scale,   y = norm(total)

Autocast would write y in fp32, and the next linear layer would cast it. Here y is written in that layer's dtype.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda.kernels.dispatch import dispatch
from sfda.kernels.norm_passes import load_channels
from sfda.kernels.triton_compat import tl, triton

MAX_CHANNELS = 8192  # the kernel holds a row in registers


class LayerNormState(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


def layer_norm_reference(
    x: Tensor, norm: LayerNormState, dtype: torch.dtype, residual: Tensor | None = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return total and y for `x` and `residual` [..., channels]. `scale` is [channels] and requires `residual`."""
    total = x if residual is None else residual + (x if scale is None else x * scale)
    return total, F.layer_norm(total.to(norm.weight.dtype), x.shape[-1:], *norm).to(dtype)


@triton.jit(do_not_specialize=["row_count"])
def _layer_norm_forward_kernel(
    x_ptr,
    residual_ptr,
    scale_ptr,
    weight_ptr,
    bias_ptr,
    eps,
    total_ptr,
    y_ptr,
    row_count,
    CHANNEL_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_SIZE)[None, :]
    offsets, mask = rows * CHANNEL_COUNT + columns, (rows < row_count) & (columns < CHANNEL_COUNT)
    x = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        if scale_ptr is not None:
            x *= load_channels(scale_ptr, columns, CHANNEL_COUNT)
        x += tl.load(residual_ptr + offsets, mask, other=0.0).to(tl.float32)
        tl.store(total_ptr + offsets, x, mask)
    centred = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / CHANNEL_COUNT, 0.0)
    normalised = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / CHANNEL_COUNT + eps)
    y = normalised * load_channels(weight_ptr, columns, CHANNEL_COUNT) + load_channels(bias_ptr, columns, CHANNEL_COUNT)
    tl.store(y_ptr + offsets, y, mask)


def layer_norm_triton(
    x: Tensor, norm: LayerNormState, dtype: torch.dtype, residual: Tensor | None = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total, y, channel_count = x, x.new_empty(x.shape, dtype=dtype), x.shape[-1]
    if residual is not None:
        total_dtype = torch.promote_types(residual.dtype, x.dtype if scale is None else torch.result_type(x, scale))
        residual, total = residual.contiguous(), torch.empty_like(y, dtype=total_dtype)
    row_count, block_size = x.numel() // channel_count, triton.next_power_of_2(channel_count)
    block_rows = max(1, 2048 // block_size)
    _layer_norm_forward_kernel[triton.cdiv(row_count, block_rows),](
        x.contiguous(), residual, scale, *norm, total, y, row_count, channel_count, block_rows, block_size
    )
    return total, y


layer_norm = dispatch(layer_norm_reference, layer_norm_triton, lambda x: x.shape[-1] <= MAX_CHANNELS)
