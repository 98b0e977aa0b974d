"""Validation of weights."""

import torch
from torch import nn


def find_invalid_weights(network: nn.Module) -> list[str]:
    """Return the names of parameters and running statistics that are non-finite or a negative variance."""
    # Other buffers, such as attention masks, may be infinite by design.
    statistics = {name: tensor for name, tensor in network.named_buffers() if "running_" in name}
    invalid_names = []
    for name, tensor in (dict(network.named_parameters()) | statistics).items():
        if tensor.numel():
            extrema = torch.stack(tensor.detach().aminmax())  # `isfinite` on the whole tensor is five times slower
            if not extrema.isfinite().all() or (name.endswith("running_var") and extrema[0] < 0):
                invalid_names.append(name)
    return invalid_names
