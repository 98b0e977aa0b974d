"""AdaContrast: pseudo-labels from a neighbour vote, and contrastive learning without same-class negatives."""

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from sfda.algorithms.nearest_neighbours import MemoryBank, find_nearest_keys
from sfda.data.augmentation import Augmentation
from sfda.data.images import Batch, Images
from sfda.methods.base import Adapted, Method
from sfda.methods.tuning import DIGITS, Tuner, Tuning, entropy
from sfda.models.classifier import Classifier
from sfda.models.heads import make_autocast
from sfda.runtime.settings import Recipe, merge_recipes
from sfda.training.optimiser import Optimisation
from sfda.training.run import RunContext
from sfda.training.time_estimate import StageWorkload


class AdaContrast(Tuning):
    batch_size: int = Field(default=128, ge=2)
    """Images per batch."""
    neighbours: PositiveInt = 10
    """Neighbours that vote on an image's pseudo-label."""
    momentum: float = Field(default=0.999, ge=0, le=1)
    """Decay per step of the momentum model's exponential moving average."""
    temperature: PositiveFloat = 0.07
    """Temperature of the contrastive loss."""
    queue: PositiveInt = 16_384
    """Number of past keys that are queued as negatives."""
    optimiser: Optimisation = Optimisation(kind="nesterov", lr=2e-4, head_lr=2e-3, weight_decay=1e-4, schedule="cosine")
    strong_views: Augmentation = Augmentation(
        min_area=0.2, max_aspect=4 / 3, shift=True, flip=True, blur=0.5, colour=0.5, grey=0.2
    )


def compute_adacontrast_loss(
    logits: Tensor,
    pseudo_labels: Tensor,
    queries: Tensor,
    keys: Tensor,
    queue: Tensor,
    queue_labels: Tensor,
    temperature: float,
) -> Tensor:
    """Return cross-entropy + InfoNCE - diversity. `queries`, `keys` and `queue` must be L2-normalised."""
    queries = queries / temperature
    negatives = queries @ queue.T
    negatives.detach().masked_fill_(pseudo_labels[:, None] == queue_labels, -torch.inf)  # their gradient is 0 anyway
    similarities = torch.cat([(queries * keys).sum(1, keepdim=True), negatives], 1)
    contrastive = F.cross_entropy(similarities, torch.zeros_like(pseudo_labels))
    return F.cross_entropy(logits, pseudo_labels) + contrastive - entropy(logits.softmax(1).mean(0))


def adapt(model: Classifier, images: Images, settings: AdaContrast, run: RunContext) -> Adapted:
    model = model.clone()
    momentum_model = model.clone().train().requires_grad_(False)
    memory_bank, tuner = MemoryBank.from_model(model, images), Tuner(model, images, settings, run)
    run.seed_rng("queue")
    queue_size = max(settings.queue, settings.batch_size)
    queue = F.normalize(torch.randn(queue_size, memory_bank.features.shape[1], device=images.device))
    queue = queue.to(images.device_context.dtype)  # avoids a cast of the whole queue in every step
    queue_labels = torch.randint(len(model.classes), (queue_size,), device=images.device)
    queue_indices = torch.arange(min(settings.batch_size, len(images)), device=images.device)  # of the next keys

    @torch.no_grad()
    def refine_pseudo_labels(weak_view: Tensor) -> Tensor:
        features, _ = model.features_and_logits(weak_view)
        neighbours = find_nearest_keys(F.normalize(features), memory_bank.keys, settings.neighbours)
        return memory_bank.probabilities[neighbours].mean(1).argmax(1)

    def compute_loss(batch: Batch) -> Tensor:
        weak_view, query_view, key_view = batch.views()
        with torch.no_grad():
            torch._foreach_lerp_(list(momentum_model.parameters()), list(model.parameters()), 1 - settings.momentum)
            pseudo_labels = refine_pseudo_labels(weak_view)
            momentum_features, momentum_logits = momentum_model.features_and_logits(weak_view)
            memory_bank.update_entries(batch.index, momentum_features, momentum_logits.softmax(1))
            keys = F.normalize(momentum_model.features_and_logits(key_view)[0])
            # Enqueueing the keys before the loss is safe: each is masked by its own pseudo-label.
            queue[queue_indices], queue_labels[queue_indices] = keys.to(queue.dtype), pseudo_labels
            queue_indices.add_(len(queue_indices)).remainder_(queue_size)
        features, logits = model.features_and_logits(query_view)
        queries, temperature = F.normalize(features), settings.temperature
        with make_autocast(query_view):  # for the product with the queue
            return compute_adacontrast_loss(logits, pseudo_labels, queries, keys, queue, queue_labels, temperature)

    queue_state = {"queue": queue, "queue_labels": queue_labels, "places": queue_indices}
    for _ in tuner.epochs(slow=momentum_model, **queue_state, **vars(memory_bank)):  # the keywords are checkpoint keys
        tuner.train_epoch(compute_loss, settings.strong_views, settings.strong_views)
    return Adapted(model)


def estimate_work(settings: AdaContrast, image_count: int, model: Classifier) -> dict[str, StageWorkload]:
    inference_passes = 1 + 3 * settings.epochs
    return {"adapt": StageWorkload.from_epochs(image_count, settings.epochs, settings.batch_size, inference_passes)}


_DIGIT_TRAINING = {"epochs": 10, "batch_size": 64, "momentum": 0.99, "queue": 1024}
_DIGIT_VIEWS = {"strong_views.flip": False, "strong_views.min_area": 0.5}
PAPER: Recipe = merge_recipes(DIGITS, {"digits": {**_DIGIT_TRAINING, **_DIGIT_VIEWS}})

METHOD = Method(AdaContrast, {"fast": PAPER, "paper": PAPER}, adapt, work=estimate_work)
