"""Per-class ranking of images."""

import torch
from torch import Tensor


def rank_within_class(costs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's rank within its class (0 for the lowest of `costs`), and the size of that class."""
    order = costs.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    class_sizes = labels.bincount()
    rank = torch.empty_like(labels)
    rank[order] = torch.arange(len(labels), device=labels.device) - (class_sizes.cumsum(0) - class_sizes)[labels[order]]
    return rank, class_sizes[labels]
