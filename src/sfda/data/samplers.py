"""Batch samplers, which return index tensors [steps, batch].

Every batch is full, because the last one wraps around. So one CUDA graph serves a whole stage, no image
is dropped, and BatchNorm never receives a batch of one.
"""

import math

import torch
from torch import Tensor


def count_batches(image_count: int, batch_size: int) -> int:
    return math.ceil(image_count / batch_size)


def make_sequential_batches(indices: Tensor, batch_size: int) -> Tensor:
    """Batch one pass over `indices` in order, with no duplicate within a batch."""
    starts = torch.arange(count_batches(len(indices), batch_size), device=indices.device)[:, None] * batch_size
    offsets = torch.arange(min(batch_size, len(indices)), device=indices.device)
    return indices[(starts + offsets) % max(1, len(indices))]


def make_shuffled_batches(indices: Tensor, batch_size: int) -> Tensor:
    """Batch one pass over `indices` in random order, with no duplicate within a batch."""
    return make_sequential_batches(indices[torch.randperm(len(indices), device=indices.device)], batch_size)


def sample_batches(indices: Tensor, batch_size: int, step_count: int) -> Tensor:
    """Return exactly `step_count` batches of `batch_size`, from as many shuffled passes as necessary."""
    pass_count = math.ceil(step_count * batch_size / len(indices))
    passes = torch.rand(pass_count, len(indices), device=indices.device).argsort()
    return indices[passes.flatten()[: step_count * batch_size]].view(step_count, batch_size)
