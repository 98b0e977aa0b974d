"""Wide 3 x 3 convolutions in fp32 on a CPU, by Winograd's F(4 x 4, 3 x 3): 36 products per tile instead of 144.

oneDNN's direct convolution already reaches the CPU's peak throughput, so only less arithmetic is faster. The relative
error against it is about 1e-5 in fp32, which rules out bf16.

5 x 5 with stride 2, as in the digit CNN, is 3 x 3 with stride 1 on blocks of 2 x 2 pixels.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TILE_SIZE, WINDOW_SIZE = 4, 6  # side lengths of an output tile and of the input window that it reads
MIN_CHANNELS = 96  # amortises the transforms of the feature maps
MIN_BATCH_PIXELS = 750  # amortises the transform of the weights
MIN_TILE_COVERAGE = 0.7  # the fraction of the tiles' pixels that are not padding
_SUPPORTED_SHAPES = ((3, 3), (1, 1), (1, 1)), ((5, 5), (2, 2), (2, 2))  # kernel size, stride and padding


def _make_2d_transform(*rows: list[float]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float32, device="cpu")
    return torch.kron(matrix, matrix)


# For the interpolation points 0, 1, -1, 2, -2 and infinity.
_INPUT_TRANSFORM = _make_2d_transform(
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
)
_WEIGHT_TRANSFORM = _make_2d_transform([6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]) / 24**2
_OUTPUT_TRANSFORM = _make_2d_transform(
    [1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]
)


class WinogradConv2d(nn.Conv2d):
    """An `nn.Conv2d`, with the same state dict, that uses Winograd's algorithm for large fp32 channels-last inputs."""

    def forward(self, input: Tensor) -> Tensor:
        if self._is_faster_for(input):
            return compute_winograd_conv2d(input, self.weight, self.bias)
        return super().forward(input)

    def _is_faster_for(self, x: Tensor) -> bool:
        if x.dim() != 4 or x.stride(1) != 1 or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return False
        output_size = [math.ceil(side / self.stride[0]) for side in x.shape[2:]]
        pixel_count, tiled_count = math.prod(output_size), TILE_SIZE**2 * math.prod(_count_tiles(output_size))
        return len(x) * pixel_count >= MIN_BATCH_PIXELS and pixel_count >= MIN_TILE_COVERAGE * tiled_count


def swap_convolutions(network: nn.Module) -> None:
    """Turn each eligible `nn.Conv2d` of `network` into a `WinogradConv2d`, in place."""
    if has_avx512():  # halves the time of direct convolution, but not of the transforms
        return
    for layer in network.modules():
        if type(layer) is nn.Conv2d and (layer.kernel_size, layer.stride, layer.padding) in _SUPPORTED_SHAPES:
            is_wide = min(layer.out_channels, layer.in_channels * math.prod(layer.stride)) >= MIN_CHANNELS
            if is_wide and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros"):
                layer.__class__ = WinogradConv2d


def restore_convolutions(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is WinogradConv2d:
            layer.__class__ = nn.Conv2d  # type: ignore[assignment]


def has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_f"))


def _count_tiles(size: Sequence[int]) -> list[int]:
    return [math.ceil(side / TILE_SIZE) for side in size]


def _pack_blocks(x: Tensor) -> Tensor:
    """Rearrange `x` into blocks of 2 x 2 pixels, with four times the channels."""
    batch_size, channel_count, height, width = x.shape
    if height % 2 or width % 2:
        x = F.pad(x, (0, width % 2, 0, height % 2))
    row_pairs = x.permute(0, 2, 3, 1).reshape(batch_size, -1, 2, x.shape[3] // 2, 2 * channel_count)
    return row_pairs.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)


def _transform_tiles(x: Tensor, transform: Tensor, margin: int) -> Tensor:
    """Apply `transform` to each tile of `x`, extended by `margin` pixels. Return [36, tiles, channels]."""
    bottom, right = (-side % TILE_SIZE + margin for side in x.shape[2:])
    padded, side = F.pad(x.permute(0, 2, 3, 1), (0, 0, margin, right, margin, bottom)), TILE_SIZE + 2 * margin
    tiles = padded.unfold(1, side, TILE_SIZE).unfold(2, side, TILE_SIZE).movedim(3, -1)
    return (transform @ tiles.reshape(-1, side**2, x.shape[1])).transpose(0, 1)


def _transform_weights(weight: Tensor) -> Tensor:
    """Return the transformed `weight` as [36, in_channels, out_channels]."""
    return (_WEIGHT_TRANSFORM @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, *weight.shape[:2]).mT


def _transform_outputs(products: Tensor, bias: Tensor | None, size: Sequence[int]) -> Tensor:
    """Convert `products` [36, tiles, channels] to channels-last feature maps of height and width `size`."""
    if bias is not None:
        products[WINDOW_SIZE + 1] += bias  # the point (1, 1), which every output adds once
    (rows, columns), channel_count = _count_tiles(size), products.shape[2]
    tiles = (_OUTPUT_TRANSFORM @ products.transpose(0, 1)).view(-1, rows, columns, TILE_SIZE, TILE_SIZE, channel_count)
    maps = tiles.transpose(2, 3).reshape(-1, TILE_SIZE * rows, TILE_SIZE * columns, channel_count)
    return maps[:, : size[0], : size[1]].contiguous().permute(0, 3, 1, 2)


def _compute_input_grad(transformed_grad: Tensor, size: Sequence[int]) -> Tensor:
    """Scatter each window's gradient to its input positions, and sum where windows overlap."""
    (rows, columns), channel_count, overlap = _count_tiles(size), transformed_grad.shape[2], WINDOW_SIZE - TILE_SIZE
    windows = _INPUT_TRANSFORM.T @ transformed_grad.transpose(0, 1)
    windows = windows.view(-1, rows, columns, WINDOW_SIZE, WINDOW_SIZE, channel_count).transpose(2, 3)
    padded = windows.new_zeros(len(windows), rows + 1, TILE_SIZE, columns + 1, TILE_SIZE, channel_count)
    padded[:, :-1, :, :-1] = windows[:, :, :TILE_SIZE, :, :TILE_SIZE]
    padded[:, 1:, :overlap, :-1].add_(windows[:, :, TILE_SIZE:, :, :TILE_SIZE])
    padded[:, :-1, :, 1:, :overlap].add_(windows[:, :, :TILE_SIZE, :, TILE_SIZE:])
    padded[:, 1:, :overlap, 1:, :overlap].add_(windows[:, :, TILE_SIZE:, :, TILE_SIZE:])
    maps = padded.flatten(3, 4).flatten(1, 2)
    return maps[:, 1 : size[0] + 1, 1 : size[1] + 1].contiguous().permute(0, 3, 1, 2)


def compute_winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.shape[-1] == 5:
        x, weight = _pack_blocks(x), _pack_blocks(weight)
    return cast(Tensor, _WinogradFunction.apply(x, weight, bias))


class _WinogradFunction(torch.autograd.Function):
    """Save the transformed inputs and weights, which costs memory but halves the backward pass's transforms."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs, weights = _transform_tiles(x, _INPUT_TRANSFORM, 1), _transform_weights(weight)
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weights)
        return _transform_outputs(inputs @ weights, bias, x.shape[2:]).detach()  # a view forbids in-place ops

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weights), products_grad = ctx.saved_tensors, _transform_tiles(grad_output, _OUTPUT_TRANSFORM.T, 0)
        x_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _compute_input_grad(products_grad @ weights.mT, grad_output.shape[2:])
        if ctx.needs_input_grad[1]:
            weight_grad = _WEIGHT_TRANSFORM.T @ (products_grad.mT @ inputs).flatten(1)
            weight_grad = weight_grad.view(3, 3, products_grad.shape[2], inputs.shape[2]).permute(2, 3, 0, 1)
        if ctx.needs_input_grad[2]:
            bias_grad = grad_output.sum((0, 2, 3))
        return x_grad, weight_grad, bias_grad
