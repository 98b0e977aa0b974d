"""Seeded evidence in which each class is a cluster, with cosines on the scale of SigLIP 2's."""

import torch
from torch.nn import functional as F

from sfda.algorithms.posterior import PosteriorSettings


def make_evidence(class_sizes, seed, signal=1.3, known_count=None, name_order=None, has_names=True):
    """Return true labels and evidence. `signal` is the true class's lead in the model's unit-variance logits."""
    torch.manual_seed(seed)
    class_count, known_count = len(class_sizes), known_count or len(class_sizes)
    labels = torch.arange(class_count).repeat_interleave(torch.tensor(class_sizes))
    labels = labels[torch.randperm(len(labels))]
    directions = torch.eye(128)
    features = directions[labels] + directions[-1] + 0.08 * torch.randn(len(labels), 128)
    names = F.normalize(0.2 * directions[:known_count] + directions[-2])[name_order or slice(None)]
    logits = 2 * (signal * F.one_hot(labels, class_count) + torch.randn(len(labels), class_count))[:, :known_count]
    variants = logits + torch.randn(3, *logits.shape)
    evidence = PosteriorSettings().build_evidence(variants, features, names if has_names else None)
    return labels.clamp_max(known_count), evidence
