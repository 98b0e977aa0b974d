"""Predictions of the source model on the target before training, robust to class imbalance."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda.algorithms.ranking import rank_within_class
from sfda.algorithms.target_statistics import copy_with_target_statistics
from sfda.data.images import Images
from sfda.models.classifier import Classifier
from sfda.models.frozen import get_batch_norms
from sfda.training.inference import Predictions, extract_features, run_inference

BN_SAMPLE_SIZE = 256  # images used to estimate BatchNorm statistics
SELECTION_SAMPLE_SIZE = 10_000  # images used to compare models


@dataclass(frozen=True)
class InitialPredictions:
    """Outputs computed before training. `logits` and `features` may cover only SELECTION_SAMPLE_SIZE images."""

    logits: Tensor  # [3, images, classes], with target statistics in no BatchNorm layer, the first half, and all
    features: Tensor  # under the source's and the target's statistics, concatenated
    source: Predictions  # of the unmodified model, so that callers need not recompute them


def compute_initial_predictions(
    model: Classifier, images: Images, target_model: Classifier | None = None
) -> InitialPredictions:
    """Run `model` under three kinds of BatchNorm statistics. Without BatchNorm layers, the three are equal.

    Target statistics remove the style shift, but in late layers they also suppress a dominant class.
    `target_model` is `model` with the target's statistics in all layers, if the caller already has it.
    """
    target_model = target_model or copy_with_target_statistics(model, images[:BN_SAMPLE_SIZE])
    features, logits = target_features, target_logits = extract_features(model, images)
    early_logits = logits
    if target_norms := get_batch_norms(target_model):
        early_model, depth = model.clone(), (len(target_norms) + 1) // 2
        for norm, target_norm in zip(get_batch_norms(early_model)[:depth], target_norms[:depth], strict=True):
            norm.load_state_dict(target_norm.state_dict())
        early_logits = run_inference(early_model, images)
        target_features, target_logits = extract_features(target_model, images)
    return InitialPredictions(
        torch.stack([logits, early_logits, target_logits]),
        torch.cat([F.normalize(features), F.normalize(target_features)], 1),
        Predictions.from_logits(features, logits),
    )


def count_initial_forward_passes(model: Classifier, image_count: int) -> int:
    """Return the number of single-image forward passes in `compute_initial_predictions`."""
    return 3 * image_count + min(image_count, BN_SAMPLE_SIZE) if get_batch_norms(model) else image_count


def is_flip_sensitive(model: Classifier, images: Images) -> bool:
    """Return True if a horizontal flip changes most of the confident predictions of some class."""
    images = images[: max(BN_SAMPLE_SIZE, 10 * len(model.classes))]
    confidence, labels = run_inference(model, images).softmax(1).max(1)
    rank, class_size = rank_within_class(-confidence, labels)
    confident_indices = (2 * rank < class_size).nonzero()[:, 0]
    labels = labels[confident_indices]
    flipped_labels = run_inference(model, images[confident_indices], lambda inputs: model(inputs.flip(-1)).argmax(1))
    class_sizes = labels.bincount()
    changed_counts = labels[flipped_labels != labels].bincount(minlength=len(class_sizes))
    return bool(((changed_counts >= 4) & (changed_counts > 0.75 * class_sizes)).any())
