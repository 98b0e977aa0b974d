"""Equivalent forms of the strided convolutions that oneDNN computes incorrectly on a CPU.

With one output column, the bf16 weight gradient has uninitialised values, and some forward passes are wrong too.
With padding as wide as the kernel, or a 1 x 1 kernel on fewer than 16 channels, oneDNN crashes or hangs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

CHANNEL_BLOCK_SIZE = 16


class OneDnnWorkarounds(TorchFunctionMode):
    """Intercept `conv2d` calls, so that functional calls and subclasses of `nn.Conv2d` are covered too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_compute_conv2d if func is torch.conv2d else func)(*args, **(kwargs or {}))


def _compute_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if input.dim() == 4 and _to_pair(stride) != [1, 1]:
        padding = _to_pair(0 if padding == "valid" else padding)  # torch rejects "same" with a stride
        input, stride, padding = _replace_faulty_stride(input, weight, _to_pair(stride), padding, _to_pair(dilation))
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _to_pair(option: Any) -> list[int]:
    values = list(option) if isinstance(option, Iterable) else [option]
    return 2 * values if len(values) == 1 else values


def _replace_faulty_stride(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]
) -> tuple[Tensor, list[int], list[int]]:
    """Return an equivalent input, stride and padding. An affected `x` is padded and loses the skipped pixels."""
    spans = [dilation[axis] * (weight.shape[2 + axis] - 1) + 1 for axis in (0, 1)]
    output_size = [(x.shape[2 + axis] + 2 * padding[axis] - spans[axis]) // stride[axis] + 1 for axis in (0, 1)]
    is_overpadded = padding[0] >= spans[0] or padding[1] >= spans[1]
    is_narrow_pointwise = spans == [1, 1] and weight.shape[1] < CHANNEL_BLOCK_SIZE
    if not (is_overpadded or is_narrow_pointwise or output_size[1] == 1):
        return x, stride, padding
    padded = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        if spans[axis] == 1 or output_size[axis] == 1:
            windows = padded.unfold(2 + axis, spans[axis], stride[axis])
            padded, stride[axis] = windows.movedim(-1, 3 + axis).flatten(2 + axis, 3 + axis), 1
    memory_format = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    return padded.contiguous(memory_format=memory_format), stride, [0, 0]
