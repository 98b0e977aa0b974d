"""Negative Ensemble Learning (NEL). docs/methods/nel.md has the citation and our choices.

An ensemble learns which classes each image is *not*. Wrong pseudo-labels keep a low confidence under that
weak signal, and are replaced as the ensemble's confidence grows. One model then trains on the refined pseudo-labels.
"""

from dataclasses import dataclass

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from sfda.algorithms.ranking import rank_within_class
from sfda.data.augmentation import Augmentation
from sfda.data.images import Batch, Images
from sfda.data.samplers import count_batches, make_shuffled_batches
from sfda.kernels import confidence
from sfda.kernels.negative_loss import negative_loss
from sfda.methods.base import Adapted, Method
from sfda.models.classifier import Classifier
from sfda.runtime.files import compute_digest
from sfda.runtime.memory import check_table_memory
from sfda.runtime.settings import Recipe, Settings
from sfda.training.cuda_graph import Step
from sfda.training.ensemble import Members
from sfda.training.inference import predict_labels
from sfda.training.optimiser import Optimisation, Optimiser
from sfda.training.run import RunContext, Stateful
from sfda.training.supervised import Training, fit_classifier
from sfda.training.time_estimate import StageWorkload


class Refinement(Settings):
    epochs: PositiveInt = 200
    """Epochs of pseudo-label refinement."""
    batch_size: int = Field(default=32, ge=2)
    """Images per batch, for each member."""
    members: PositiveInt = 3
    """Networks in the ensemble (N_e)."""
    alpha: float = Field(default=0.9, gt=0, lt=1)
    """Confidence threshold on a pseudo-label's probability."""
    history: PositiveInt = 10
    """Epochs in the moving average (N_a)."""
    residual_labels: NonNegativeInt = 0
    """Residual labels per member (N_RL); 0 splits the other classes equally between the members."""
    disjoint_labels: bool = True
    """Give the members disjoint residual labels instead of identical ones."""
    different_views: bool = True
    """Augment each image independently for each member."""
    online: bool = True
    """Relabel after every epoch. Otherwise pseudo-labels are only filtered at the end (two-step)."""
    fresh_heads: bool = True
    """Reinitialise the members' heads instead of copying the source model's."""
    max_class_weight: float = Field(default=30, ge=0)
    """Upper bound on the class-balancing weights; 0 disables them, as in the thesis's loss."""
    optimiser: Optimisation = Optimisation()
    views: Augmentation = Augmentation(
        min_area=0.08, max_aspect=4 / 3, shift=True, rotation=15, flip=True, blur=0.5, colour=0.8, grey=0.2
    )


class Nel(Refinement):
    final: Training = Training(epochs=200)


TRAINING_FRACTION = 0.8  # typical fraction of the images in final training, for time estimates
MEMORY_HINT = "Use fewer images, more memory, or a shorter moving average (--set history=N)."


class Ensemble:
    """The ensemble's members, the pseudo-labels that they refine, and their training step."""

    def __init__(
        self, model: Classifier, images: Images, labels: Tensor, settings: Refinement, *, record_logits: bool = True
    ) -> None:
        """With `record_logits` False no logit history is allocated, for a caller that relabels from its own logits."""
        self.images, self.pseudo_labels, self.settings = images, labels.clone(), settings
        class_count, history_length = len(model.classes), settings.history if record_logits else 0
        table_count = history_length + 1  # the logit history and the probabilities
        check_table_memory(table_count, len(images), class_count, images.device, MEMORY_HINT)
        members = [model.clone().train() for _ in range(settings.members)]
        if settings.fresh_heads:
            for member in members:
                member.reset_heads()
        self.members = Members(members)
        self.optimiser = Optimiser(
            settings.optimiser,
            [parameter for member in members for parameter in member.backbone_parameters()],
            [parameter for member in members for parameter in member.head_parameters()],
            settings.epochs * count_batches(len(images), settings.batch_size),
        )
        self.logit_history = torch.zeros(history_length, len(images), class_count, device=images.device)
        self.history_index = torch.zeros((), dtype=torch.long, device=images.device)
        self.class_weights = torch.ones(class_count, device=images.device)
        # A single member gets half of the other classes, since using all of them would be positive learning.
        default_residual_count = max(1, (class_count - 1) // max(2, settings.members))
        self.residual_count = min(settings.residual_labels, class_count - 1) or default_residual_count

    def step(self, batch: Batch) -> Tensor:
        """Update all members with the negative learning loss on their residual labels (eq. 4.8)."""
        views = batch.views()  # must outlive the backward pass: see Members.forward
        logits = self.members(views)
        if len(self.logit_history):
            confidence.record_logits(self.logit_history, self.history_index, batch.index, logits)
        stride = self.residual_count if self.settings.disjoint_labels else 0
        pseudo_labels = self.pseudo_labels[batch.index]
        loss = negative_loss(logits, pseudo_labels, batch.keys, self.class_weights, self.residual_count, stride)
        return self.optimiser.minimise(loss)

    def train_epoch(self, epoch: int, step: Step) -> float:
        settings = self.settings
        self.history_index.fill_(epoch % settings.history)
        if settings.max_class_weight:
            class_sizes = self.pseudo_labels.bincount(minlength=len(self.class_weights))
            inverse_frequencies = len(self.pseudo_labels) / (len(class_sizes) * class_sizes)
            self.class_weights.copy_(inverse_frequencies.clamp_max(settings.max_class_weight))
        views = [settings.views] * (settings.members if settings.different_views else 1)
        batch_indices = make_shuffled_batches(self.images.indices(), settings.batch_size)
        return step.run_epoch(self.images.batches(batch_indices, views))

    def update_pseudo_labels(self, logit_history: Tensor) -> dict[str, float]:
        """Relabel from `logit_history` (eqs. 4.5 to 4.7), and return the epoch's metrics."""
        _, gamma, labels = confidence.refine_labels(logit_history, self.pseudo_labels, self.settings.alpha)
        labels = labels if self.settings.online else self.pseudo_labels
        relabelled_count = int((labels != self.pseudo_labels).sum())
        self.pseudo_labels.copy_(labels)
        return {"gamma": gamma.item(), "relabelled": relabelled_count}

    def get_state(self) -> dict[str, Stateful | Tensor]:
        buffer = {"buffer": self.logit_history} if len(self.logit_history) else {}
        return {"members": self.members, "optimiser": self.optimiser, "labels": self.pseudo_labels, **buffer}


@dataclass(frozen=True)
class PseudoLabels:
    labels: Tensor
    probabilities: Tensor  # the ensemble's, [images, classes]

    @property
    def confidence(self) -> Tensor:
        return self.probabilities.gather(1, self.labels[:, None])[:, 0]

    def get_training_mask(self, alpha: float) -> Tensor:
        """Select images with confidence above `alpha`, plus each class's top half, to have enough to train on."""
        rank, class_size = rank_within_class(-self.confidence, self.labels)
        return (self.confidence > alpha) | (2 * rank < class_size)


def refine_pseudo_labels(
    model: Classifier, images: Images, labels: Tensor, settings: Refinement, run: RunContext
) -> PseudoLabels:
    ensemble = Ensemble(model, images, labels, settings)
    step = Step(ensemble.step, images.device, ensemble.optimiser.steps)
    for epoch in run.epochs("refine", settings.epochs, **ensemble.get_state()):
        loss = ensemble.train_epoch(epoch, step)
        run.report(ensemble.pseudo_labels, loss=loss, **ensemble.update_pseudo_labels(ensemble.logit_history))
    refined = confidence.refine_labels(ensemble.logit_history, ensemble.pseudo_labels, settings.alpha)
    return PseudoLabels(ensemble.pseudo_labels, refined.probabilities)


def refine_source_labels(model: Classifier, images: Images, settings: Refinement, run: RunContext) -> PseudoLabels:
    """Refine `model`'s predictions (stage 1). Methods with the same refinement `settings` share the result."""
    saved = run.stage(
        "refine",
        lambda run: vars(refine_pseudo_labels(model, images, predict_labels(model, images), settings, run)),  # eq. 4.4
        cache_key=compute_digest(settings.model_dump(include=set(Refinement.model_fields))),
    )
    return PseudoLabels(**{name: tensor.to(images.device) for name, tensor in saved.items()})


STALLED_NOTE = (
    "Gamma stayed at 0: no pseudo-label reached the confidence threshold alpha, so nothing was refined "
    "and the source model is kept. More epochs or more images may help."
)


def has_stalled(run: RunContext) -> bool:
    return not any(epoch.metrics["gamma"] for epoch in run.history if epoch.stage == "refine")


def adapt(model: Classifier, images: Images, settings: Nel, run: RunContext) -> Adapted:
    refined = refine_source_labels(model, images, settings, run)
    if has_stalled(run):
        return Adapted(model, refined.labels, [STALLED_NOTE])
    training_mask, final_model = refined.get_training_mask(settings.alpha), model.clone()
    fit_classifier(final_model, images[training_mask], refined.labels[training_mask], settings.final, run, "final")
    return Adapted(final_model, refined.labels)


def estimate_work(settings: Nel, image_count: int, model: Classifier) -> dict[str, StageWorkload]:
    training_count = round(TRAINING_FRACTION * image_count)
    return {
        "refine": StageWorkload.from_epochs(image_count, settings.members * settings.epochs, settings.batch_size, 1),
        "final": StageWorkload.from_epochs(training_count, settings.final.epochs, settings.final.batch_size),
    }


_DIGIT_VIEWS = {"views.flip": False, "final.views.flip": False, "final.views.min_area": 0.8, "final.views.rotation": 10}

PAPER: Recipe = {
    "digits": {"epochs": 750, **_DIGIT_VIEWS},
    "digit5/multi-source": {"epochs": 300},
    "pacs/multi-source": {"epochs": 100},
    "visda-c": {"epochs": 150, "final.epochs": 25},
    "domainnet": {"epochs": 40, "final.epochs": 100},
    "domainnet/to-infograph": {"epochs": 100},
    "domainnet/to-quickdraw": {"epochs": 100},
}

FAST: Recipe = {
    "all": {
        "epochs": 40,
        "history": 3,
        "fresh_heads": False,
        "final.epochs": 10,
        "final.optimiser.lr": 5e-5,
        "final.optimiser.head_lr": 5e-4,
        "final.optimiser.schedule": "cosine",
    },
    "digits": {
        **_DIGIT_VIEWS,
        "epochs": 24,
        "batch_size": 256,
        "optimiser.lr": 1e-3,
        "optimiser.head_lr": 1e-3,
        "views.min_area": 0.4,
        "views.colour": 0.4,
        "final.batch_size": 128,
        "final.optimiser.lr": 1e-3,
        "final.optimiser.head_lr": 1e-3,
    },
    "digit-cnn": {"epochs": 16, "history": 5, "optimiser.schedule": "cosine", "final.epochs": 5},
    "digit-cnn-small": {"batch_size": 64, "history": 2, "final.batch_size": 64},
    # Half of the initial pseudo-labels are wrong on this target, so the recipe above stalls (docs/methods/nel.md).
    "digit5/to-mnist_m": {
        "alpha": 0.6,
        "batch_size": 64,
        "history": 2,
        "optimiser.lr": 3e-4,
        "optimiser.head_lr": 3e-4,
        "views.min_area": 0.7,
        "views.grey": 0.5,
        "views.invert": 0.5,
        "final.views.invert": 0.5,
        "final.views.colour": 0.4,
    },
    "visda-c": {"epochs": 10, "final.epochs": 2},
    "domainnet": {"epochs": 10, "final.epochs": 4},
}

METHOD = Method(Nel, {"fast": FAST, "paper": PAPER}, adapt, work=estimate_work)
