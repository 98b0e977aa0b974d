"""Conversion to the channels-last memory format, for the networks that support it."""

import torch
from torch import Tensor, nn

from sfda.runtime.module_copy import copy_module


def to_channels_last(network: nn.Module) -> None:
    for parameter in network.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)


def supports_channels_last(network: nn.Module, inputs: Tensor) -> bool:
    """Return False if `network` fails on channels-last feature maps, as small ones that flatten with `view` do."""
    network_copy = copy_module(network, share_weights=True).eval()
    for layer in network_copy.modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            layer.register_forward_hook(lambda _, __, y: y.contiguous(memory_format=torch.channels_last))
    try:
        with torch.no_grad():
            network_copy(inputs.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def ensure_contiguous(network: nn.Module) -> None:
    """Make the weights and inputs contiguous. The hook also prevents fusion, which would reintroduce channels-last."""
    reset_memory_format(network)
    network.register_forward_pre_hook(_make_contiguous)


def reset_memory_format(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    for hooks in (layer._forward_pre_hooks for layer in model.modules()):
        for key in [key for key, hook in hooks.items() if hook is _make_contiguous]:
            del hooks[key]


def _make_contiguous(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].clone(memory_format=torch.contiguous_format)  # with one channel, `contiguous` keeps any strides
