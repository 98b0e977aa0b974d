"""Co-learn: the network and a nearest-centroid classifier on a guide's features pseudo-label the images for each other.

docs/methods/colearn.md has the citation and our choices.
"""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from sfda.data.augmentation import Augmentation
from sfda.data.images import Batch, Images
from sfda.methods.base import Adapted, Guided, Method
from sfda.methods.tuning import Tuner, Tuning
from sfda.models.classifier import Classifier
from sfda.runtime.settings import Recipe
from sfda.training.inference import extract_features, run_inference
from sfda.training.optimiser import Optimisation
from sfda.training.run import RunContext
from sfda.training.time_estimate import StageWorkload


class CoLearn(Tuning, Guided):
    batch_size: int = Field(default=50, ge=2)
    """Images per batch."""
    threshold: float = Field(default=0.5, ge=0, lt=1)
    """Confidence threshold of each branch (gamma)."""
    temperature: PositiveFloat = 0.01
    """Softmax temperature of the cosine similarities to the centroids (T)."""
    optimiser: Optimisation = Optimisation(kind="plain", lr=1e-2, head_lr=0, weight_decay=0, schedule="step")
    views: Augmentation = Augmentation(shift=True, flip=True, rotation=10, colour=0.3)


def compute_centroid_cosines(features: Tensor, probabilities: Tensor) -> Tensor:
    """Return the cosine similarity [images, classes] of `features` to the `probabilities`-weighted class centroids."""
    features = F.normalize(F.pad(features, (0, 1), value=1))
    return features @ F.normalize(probabilities.T @ features).T


def match_or_conf(model_probabilities: Tensor, guide_probabilities: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return MatchOrConf's pseudo-labels and their mask: the branches match, or exactly one exceeds `threshold`."""
    model_confidence, model_labels = model_probabilities.max(1)
    guide_confidence, guide_labels = guide_probabilities.max(1)
    is_model_confident, is_guide_confident = model_confidence > threshold, guide_confidence > threshold
    labels = torch.where(is_guide_confident & ~is_model_confident, guide_labels, model_labels)
    return labels, (model_labels == guide_labels) | (is_model_confident != is_guide_confident)


def adapt(
    model: Classifier, images: Images, settings: CoLearn, run: RunContext, guide: Tensor | None = None
) -> Adapted:
    features = extract_features(model, images)[0] if guide is None else guide
    model = model.clone()
    tuner = Tuner(model, images, settings, run, head=[])
    for frozen_module in (*model.get_necks(), *model.get_heads()):
        frozen_module.eval()
    pseudo_labels, weights = torch.zeros_like(images.indices()), torch.zeros(len(images), device=images.device)

    def compute_loss(batch: Batch) -> Tensor:
        losses = F.cross_entropy(model(batch.views()[0]), pseudo_labels[batch.index], reduction="none")
        return (weights[batch.index] * losses).sum() / weights[batch.index].sum().clamp_min(1)

    for _ in tuner.epochs():
        model_probabilities = run_inference(model, images).softmax(1)
        guide_logits = compute_centroid_cosines(features, model_probabilities) / settings.temperature
        labels, has_label = match_or_conf(model_probabilities, guide_logits.softmax(1), settings.threshold)
        pseudo_labels.copy_(labels)
        weights.copy_(has_label)
        tuner.train_epoch(compute_loss)
    return Adapted(model, guided=guide is not None)


def estimate_work(settings: CoLearn, image_count: int, model: Classifier) -> dict[str, StageWorkload]:
    return {"adapt": StageWorkload.from_epochs(image_count, settings.epochs, settings.batch_size, settings.epochs)}


PAPER: Recipe = {"objects": {"guide": "dinov2-base"}, "digits": {"views.flip": False}, "visda-c": {"threshold": 0.1}}

METHOD = Method(CoLearn, {"fast": PAPER, "paper": PAPER}, adapt, work=estimate_work)
