"""SHOT: information maximisation and centroid-based pseudo-labels, with the classifier frozen."""

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn import functional as F

from sfda.data.images import Batch, Images
from sfda.methods.base import Adapted, Method
from sfda.methods.tuning import DIGITS, Tuner, Tuning, entropy
from sfda.models.classifier import Classifier
from sfda.runtime.settings import Recipe, merge_recipes
from sfda.training.inference import extract_features
from sfda.training.run import RunContext
from sfda.training.time_estimate import StageWorkload


class Shot(Tuning):
    label_weight: NonNegativeFloat = 0.3
    """Weight of the cross-entropy with the centroids' pseudo-labels; 0 is SHOT-IM."""
    label_delay: NonNegativeInt = 0
    """Epochs before the pseudo-label loss is enabled."""


def compute_shot_loss(logits: Tensor, pseudo_labels: Tensor, label_weight: Tensor) -> Tensor:
    probabilities = logits.softmax(1)
    information_loss = entropy(probabilities).mean() - entropy(probabilities.mean(0))
    return information_loss + label_weight * F.cross_entropy(logits, pseudo_labels)


def compute_centroid_pseudo_labels(features: Tensor, logits: Tensor) -> Tensor:
    """Assign the nearest centroid by cosine twice: with centroids weighted by probability, then by the first labels."""
    features, weights = F.normalize(F.pad(features, (0, 1), value=1)), logits.softmax(1)
    pseudo_labels = logits.argmax(1)
    for _ in range(2):
        is_empty = pseudo_labels.bincount(minlength=logits.shape[1]) == 0
        pseudo_labels = (features @ F.normalize(weights.T @ features).T).masked_fill(is_empty, -torch.inf).argmax(1)
        weights = F.one_hot(pseudo_labels, logits.shape[1]).float()
    return pseudo_labels


def adapt(model: Classifier, images: Images, settings: Shot, run: RunContext) -> Adapted:
    model = model.clone()
    tuner = Tuner(model, images, settings, run, head=model.neck_parameters())
    pseudo_labels, label_weight = torch.zeros_like(images.indices()), torch.zeros((), device=images.device)

    def compute_loss(batch: Batch) -> Tensor:
        return compute_shot_loss(model(batch.views()[0]), pseudo_labels[batch.index], label_weight)

    for epoch in tuner.epochs():
        if settings.label_weight and epoch >= settings.label_delay:
            pseudo_labels.copy_(compute_centroid_pseudo_labels(*extract_features(model, images)))
            label_weight.fill_(settings.label_weight)
        tuner.train_epoch(compute_loss)
    return Adapted(model)


def estimate_work(settings: Shot, image_count: int, model: Classifier) -> dict[str, StageWorkload]:
    inference_passes = settings.epochs if settings.label_weight else 0
    return {"adapt": StageWorkload.from_epochs(image_count, settings.epochs, settings.batch_size, inference_passes)}


_VISDA_C = {"optimiser.lr": 1e-4, "optimiser.head_lr": 1e-3, "label_delay": 1}
PAPER: Recipe = merge_recipes(DIGITS, {"digits": {"epochs": 30, "label_weight": 0.1}, "visda-c": _VISDA_C})
FAST: Recipe = merge_recipes(PAPER, {"digits": {"epochs": 10}})

METHOD = Method(Shot, {"fast": FAST, "paper": PAPER}, adapt, work=estimate_work)
