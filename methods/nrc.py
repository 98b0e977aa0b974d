"""NRC: prediction consistency with memory-bank neighbours, weighted towards reciprocal over expanded neighbours."""

from functools import partial

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from sfda.algorithms.nearest_neighbours import MemoryBank
from sfda.data.images import Batch, Images
from sfda.methods.base import Adapted, Method
from sfda.methods.tuning import DIGITS, Tuner, Tuning, entropy
from sfda.models.classifier import Classifier
from sfda.runtime.settings import Recipe, merge_recipes
from sfda.training.run import RunContext

WEAK_AFFINITY = 0.1


class Nrc(Tuning):
    neighbours: PositiveInt = 3
    """Nearest neighbours per image (K)."""
    expanded: PositiveInt = 2
    """Expanded neighbours per neighbour (M)."""
    later_extra: NonNegativeInt = 0
    """Added to `neighbours` and `expanded` in the second half of training."""


def compute_nrc_loss(
    probabilities: Tensor, index: Tensor, memory_bank: MemoryBank, neighbour_count: int, expanded_count: int
) -> Tensor:
    neighbours = memory_bank.find_neighbours(index, neighbour_count)
    expanded_neighbours = memory_bank.find_neighbours(neighbours, expanded_count)
    is_reciprocal = (expanded_neighbours == index[:, None, None]).any(2)
    affinity = torch.where(is_reciprocal, 1.0, WEAK_AFFINITY)
    neighbour_term = (affinity[..., None] * memory_bank.probabilities[neighbours]).sum(1)
    expanded_term = WEAK_AFFINITY * memory_bank.probabilities[expanded_neighbours].sum((1, 2))
    consistency = (probabilities * (neighbour_term + expanded_term)).sum(1).mean()
    return -consistency - entropy(probabilities.mean(0))


def adapt(model: Classifier, images: Images, settings: Nrc, run: RunContext) -> Adapted:
    model = model.clone()
    memory_bank, tuner = MemoryBank.from_model(model, images), Tuner(model, images, settings, run)

    def compute_loss(extra: int, batch: Batch) -> Tensor:
        features, logits = model.features_and_logits(batch.views()[0])
        probabilities = logits.softmax(1)
        memory_bank.update_entries(batch.index, features, probabilities)
        neighbour_count, expanded_count = settings.neighbours + extra, settings.expanded + extra
        return compute_nrc_loss(probabilities, batch.index, memory_bank, neighbour_count, expanded_count)

    early_loss, late_loss = partial(compute_loss, 0), partial(compute_loss, settings.later_extra)
    for epoch in tuner.epochs(**vars(memory_bank)):
        tuner.train_epoch(late_loss if settings.later_extra and 2 * epoch >= settings.epochs else early_loss)
    return Adapted(model)


_LEARNING_RATES = {"optimiser.lr": 1e-4, "optimiser.head_lr": 1e-3}
_TRAINING: Recipe = {
    "all": {"epochs": 40, **_LEARNING_RATES, "optimiser.weight_decay": 5e-4, "optimiser.schedule": "constant"},
    "digits": {"epochs": 10, "neighbours": 5},
    "visda-c": {"epochs": 15, "neighbours": 5, "optimiser.weight_decay": 1e-3, "optimiser.schedule": "poly"},
}
OPTIMISER: Recipe = merge_recipes(_TRAINING, DIGITS)  # shared with AaD
PAPER: Recipe = merge_recipes(OPTIMISER, {"visda-c": {"expanded": 5}, "office-home": {"later_extra": 2}})

METHOD = Method(Nrc, {"fast": PAPER, "paper": PAPER}, adapt)
