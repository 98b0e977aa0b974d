"""Cosine nearest-neighbour search, in blocks so that no N x N matrix is allocated."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda.data.images import Images
from sfda.models.classifier import Classifier
from sfda.training.inference import extract_features

BLOCK_SIZE = 2**25  # elements in one block of the similarity matrix
MAX_KEYS = 65_536  # searched in a memory bank. It covers VisDA-C, and a prefix in hash order is a random sample


def find_nearest_keys(queries: Tensor, keys: Tensor, count: int, excluded: Tensor | None = None) -> Tensor:
    """Return indices [queries, count] into `keys`, skipping index `excluded[i]` for query i. Rows are L2-normalised."""
    count, row_count = min(count, len(keys) - (excluded is not None)), max(1, BLOCK_SIZE // len(keys))
    indices = queries.new_empty((len(queries), count), dtype=torch.long)
    for start in range(0, len(queries), row_count):
        block = slice(start, start + row_count)
        similarities = queries[block].detach() @ keys.T
        if excluded is not None:
            is_key = excluded[block, None] < len(keys)
            penalties = torch.where(is_key, -torch.inf, 0).to(similarities)
            similarities.scatter_add_(1, excluded[block, None] * is_key, penalties)
        indices[block] = similarities.topk(count).indices
    return indices


def find_neighbour_indices(feature_sets: Sequence[Tensor], count: int, max_keys: int | None = None) -> Tensor:
    """Return each image's neighbours [images, count], excluding itself, by mean cosine similarity over `feature_sets`.

    Only the first `max_keys` images are searched. In hash order they are a random sample.
    """
    joint_features = torch.cat([F.normalize(features) for features in feature_sets], 1)
    keys = joint_features[:max_keys]
    key_neighbours = find_nearest_keys(keys, keys, count, torch.arange(len(keys), device=keys.device))
    return torch.cat([key_neighbours, find_nearest_keys(joint_features[len(keys) :], keys, key_neighbours.shape[1])])


@dataclass(frozen=True)
class MemoryBank:
    """The latest normalised feature and class probabilities of every target image."""

    features: Tensor
    probabilities: Tensor

    @classmethod
    def from_model(cls, model: Classifier, images: Images) -> "MemoryBank":
        features, logits = extract_features(model, images)
        return cls(F.normalize(features), logits.softmax(1))

    @property
    def keys(self) -> Tensor:
        """The searched features, limited so that epoch time is linear in the image count."""
        return self.features[:MAX_KEYS]

    def update_entries(self, indices: Tensor, features: Tensor, probabilities: Tensor) -> None:
        self.features[indices] = F.normalize(features.detach())
        self.probabilities[indices] = probabilities.detach()

    def find_neighbours(self, indices: Tensor, count: int) -> Tensor:
        """Return neighbour indices [*indices.shape, count], excluding each image itself."""
        flat_indices = indices.flatten()
        return find_nearest_keys(self.features[flat_indices], self.keys, count, flat_indices).view(*indices.shape, -1)
