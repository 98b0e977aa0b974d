"""AaD: attract each prediction to those of its neighbours, and disperse it from the rest of the batch."""

from functools import partial

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from sfda.algorithms.nearest_neighbours import MemoryBank
from sfda.data.images import Batch, Images
from sfda.methods.base import Adapted, Method
from sfda.methods.nrc import OPTIMISER
from sfda.methods.tuning import Tuner, Tuning
from sfda.models.classifier import Classifier
from sfda.runtime.settings import Recipe, merge_recipes
from sfda.training.run import RunContext


class Aad(Tuning):
    neighbours: PositiveInt = 3
    """Nearest neighbours per image (K)."""
    later_fewer: NonNegativeInt = 0
    """Subtracted from `neighbours` in the second half of training."""
    decay: NonNegativeFloat = 1
    """The dispersion term has weight (1 + 10 t)^-decay at progress t (beta)."""


def compute_aad_loss(
    probabilities: Tensor, index: Tensor, memory_bank: MemoryBank, neighbour_count: int, dispersion_weight: Tensor
) -> Tensor:
    neighbour_probabilities = memory_bank.probabilities[memory_bank.find_neighbours(index, neighbour_count)]
    attraction = (probabilities * neighbour_probabilities.sum(1)).sum(1)
    dispersion = (probabilities * (probabilities.sum(0) - probabilities)).sum(1)
    return (dispersion_weight * dispersion - attraction).mean()


def adapt(model: Classifier, images: Images, settings: Aad, run: RunContext) -> Adapted:
    model = model.clone()
    memory_bank, tuner = MemoryBank.from_model(model, images), Tuner(model, images, settings, run)
    step_count = torch.zeros((), device=images.device)

    def compute_loss(neighbour_count: int, batch: Batch) -> Tensor:
        features, logits = model.features_and_logits(batch.views()[0])
        probabilities = logits.softmax(1)
        memory_bank.update_entries(batch.index, features, probabilities)
        dispersion_weight = (1 + 10 * step_count.add_(1) / tuner.total_steps) ** -settings.decay
        return compute_aad_loss(probabilities, batch.index, memory_bank, neighbour_count, dispersion_weight)

    early_loss = partial(compute_loss, settings.neighbours)
    late_loss = partial(compute_loss, max(1, settings.neighbours - settings.later_fewer))
    for epoch in tuner.epochs(steps=step_count, **vars(memory_bank)):
        tuner.train_epoch(late_loss if settings.later_fewer and 2 * epoch >= settings.epochs else early_loss)
    return Adapted(model)


# With few classes, many pairs in a batch have the same class, so dispersion must decay fast (paper: VisDA-C).
FEW_CLASSES: Recipe = {tag: {"decay": 5} for tag in ("visda-c", "pacs", "digits")}
PAPER: Recipe = merge_recipes(
    OPTIMISER,
    FEW_CLASSES,
    {"digits": {"optimiser.lr": 1e-3}, "office31": {"epochs": 50}, "office-home": {"later_fewer": 1, "decay": 0}},
)

METHOD = Method(Aad, {"fast": PAPER, "paper": PAPER}, adapt)
