"""Deep copies of arbitrary modules."""

import copy
from typing import TypeVar

from torch import Tensor, nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def copy_module(network: ModuleT, share_weights: bool = False) -> ModuleT:
    """Deep-copy `network`, including non-leaf tensor attributes (as from `weight_norm`), which `deepcopy` rejects."""
    attributes = (value for layer in network.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    memo = {id(tensor): tensor.detach().clone() for tensor in attributes if not tensor.is_leaf}
    if share_weights:
        memo |= {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    return copy.deepcopy(network, memo)
