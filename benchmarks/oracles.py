"""Experiments that read true target labels. They are not source-free methods, so their names start with `oracle`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from sfda.evaluation.labelled_domain import LabelledDomain
from sfda.methods import compute_code_digest, find_method, nel
from sfda.methods.base import Adapted, Configurable, Method, S
from sfda.models.classifier import Classifier
from sfda.runtime.settings import Overrides, Recipe
from sfda.training.inference import predict_labels
from sfda.training.run import RunContext
from sfda.training.supervised import Replay, Training, fit_classifier

DomainLoader = Callable[[], LabelledDomain]
CONFUSABLE_DIGITS = {"2": "7", "3": "8", "7": "1", "5": "6", "6": "5"}


@dataclass(frozen=True)
class Oracle(Configurable[S]):
    adapt: Callable[[Classifier, LabelledDomain, DomainLoader, S, RunContext], Adapted]

    def bind_domains(self, target: LabelledDomain, load_source: DomainLoader) -> Callable[..., Adapted]:
        """Return `adapt` with `target` and `load_source` bound, so that it has a method's signature."""
        return lambda model, _, settings, run: self.adapt(model, target, load_source, settings, run)


def train_upper_bound(
    model: Classifier, target: LabelledDomain, load_source: DomainLoader, settings: Training, run: RunContext
) -> Adapted:
    """Train on the source and `target` together with their true labels (the thesis's upper bound)."""
    source, model = load_source(), model.clone()
    replay = Replay(source.images, source.true_labels, settings.batch_size)
    fit_classifier(model, target.images, target.true_labels, settings, run, "oracle", replay)
    return Adapted(model)


class NoiseStudySettings(nel.Refinement):
    noise: Literal["shift", "symmetric", "asymmetric"] = "shift"
    """Label noise: the source model's errors, or as many uniformly random ones, or as many between similar classes."""


def corrupt_labels(true_labels: Tensor, error_count: int, noise: str, classes: list[str]) -> Tensor:
    """Return `true_labels` with `error_count` of them changed, or fewer if fewer images have a confusable class.

    Asymmetric noise maps digits by `CONFUSABLE_DIGITS`, and any other class to the next one.
    """
    if noise == "symmetric":
        wrong_labels = (true_labels + torch.randint_like(true_labels, 1, len(classes))) % len(classes)
    elif set(classes) == set("0123456789"):
        label_map = true_labels.new_tensor([classes.index(CONFUSABLE_DIGITS.get(name, name)) for name in classes])
        wrong_labels = label_map[true_labels]
    else:
        wrong_labels = (true_labels + 1) % len(classes)
    candidates = (wrong_labels != true_labels).nonzero()[:, 0]
    indices = candidates[torch.randperm(len(candidates), device=true_labels.device)[:error_count]]
    return true_labels.index_put((indices,), wrong_labels[indices])


def run_noise_study(
    model: Classifier, target: LabelledDomain, _: DomainLoader, settings: NoiseStudySettings, run: RunContext
) -> Adapted:
    """Measure how well negative learning separates wrong labels from correct ones (the thesis's figure 5.4)."""
    true_labels, class_count = target.true_labels, len(model.classes)
    labels = predict_labels(model, target.images)
    run.seed_rng("noise")
    if settings.noise != "shift":
        labels = corrupt_labels(true_labels, int((labels != true_labels).sum()), settings.noise, model.classes)
    refined = nel.refine_pseudo_labels(model, target.images, labels, settings, run)
    confidence = refined.probabilities.gather(1, labels[:, None])[:, 0]
    confusion = (true_labels * class_count + labels).bincount(minlength=class_count**2)
    measurements = {
        "confusion": confusion.view(class_count, class_count).tolist(),
        "right": confidence[labels == true_labels].histc(20, 0, 1).tolist(),
        "wrong": confidence[labels != true_labels].histc(20, 0, 1).tolist(),
    }
    return Adapted(model, labels, measurements=measurements)


def _extract_nel_recipes(is_final_stage: bool) -> dict[str, Recipe]:
    """Return NEL's recipes with only the `final.` settings, without that prefix, or with only the other settings."""

    def filter_overrides(overrides: Overrides) -> Overrides:
        keys = [key for key in overrides if key.startswith("final.") == is_final_stage]
        return {key.removeprefix("final."): overrides[key] for key in keys}

    return {
        name: {tag: filter_overrides(overrides) for tag, overrides in recipe.items()}
        for name, recipe in nel.METHOD.recipes.items()
    }


ORACLES: dict[str, Oracle[Any]] = {
    "oracle": Oracle(Training, _extract_nel_recipes(is_final_stage=True), train_upper_bound),
    "oracle-noise": Oracle(NoiseStudySettings, _extract_nel_recipes(is_final_stage=False), run_noise_study),
}


def find_experiment(name: str) -> Method[Any] | Oracle[Any]:
    return ORACLES.get(name) or find_method(name)


def compute_experiment_digest(name: str) -> str:
    return "" if name in ORACLES else compute_code_digest(name)
