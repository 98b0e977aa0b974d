"""The source-only baseline (no adaptation), and the training recipes of source models."""

from collections.abc import Sequence

from torch import Tensor

from sfda.data.images import Images
from sfda.methods.base import Adapted, Method
from sfda.models.architectures import build_classifier
from sfda.models.classifier import Classifier, HeadType
from sfda.runtime.errors import InputError
from sfda.runtime.settings import Overrides, Recipe, Settings, collect_overrides
from sfda.training.run import RunContext
from sfda.training.supervised import Training, fit_classifier


class SourceTraining(Training):
    layout: HeadType = "linear"
    """Layers after the backbone: one linear layer, SHOT's bottleneck, or D-MCD's two heads."""


TRAINING: Recipe = {
    "all": {"optimiser.lr": 5e-5, "optimiser.head_lr": 5e-4},
    "digits": {
        "epochs": 10,
        "batch_size": 128,
        "optimiser.lr": 1e-3,
        "optimiser.head_lr": 1e-3,
        "optimiser.schedule": "cosine",
        "views.min_area": 0.8,
        "views.blur": 0.5,
        "views.rotation": 10,
        "views.flip": False,
    },
    # Digit scale varies between data sets: without zoom-out, a USPS model predicts no 9 on MNIST.
    "digit-cnn": {"views.max_area": 2, "views.colour": 0.4},
    "digit-cnn-small": {"epochs": 15, "batch_size": 64, "views.min_area": 0.3, "views.colour": 0.6},
}


def resolve_training_settings(
    tags: Sequence[str],
    suite: Overrides | None = None,
    method: Recipe | None = None,
    overrides: Overrides | None = None,
) -> SourceTraining:
    """Return the `TRAINING` recipe for `tags`, overridden in order by `suite`, `method` and the user's `overrides`."""
    defaults = {**collect_overrides(TRAINING, tags), **(suite or {}), **collect_overrides(method or {}, tags)}
    return SourceTraining().apply_overrides({**defaults, **(overrides or {})})


def train_source(
    arch: str, classes: list[str], images: Images, labels: Tensor, settings: SourceTraining, run: RunContext
) -> Classifier:
    if len(images) < 2:
        raise InputError(f"Training needs at least two images, but got {len(images)}.")
    run.seed_rng("new model")
    model = build_classifier(arch, classes, True, images.preprocessing, settings.layout)
    model = model.copy_to_device(images.device_context)
    fit_classifier(model, images, labels, settings, run, "source")
    return model


def adapt(model: Classifier, images: Images, settings: Settings, run: RunContext) -> Adapted:
    return Adapted(model)


METHOD = Method(Settings, {"fast": {}, "paper": {}}, adapt)
