"""A domain with its true labels as class indices: for scoring, and for training source models."""

import logging
from dataclasses import dataclass

from torch import Tensor

from sfda.data.images import Images
from sfda.data.labels.class_indices import get_class_indices, is_known
from sfda.evaluation.domain import Domain
from sfda.evaluation.sanity_checks import get_accuracy_warning
from sfda.runtime.errors import InputError
from sfda.runtime.files import compute_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledDomain:
    domain: Domain
    true_labels: Tensor

    @classmethod
    def from_domain(cls, domain: Domain, classes: list[str], allow_partial: bool = False) -> "LabelledDomain":
        """Read the labels of `domain`. `allow_partial` permits unlabelled images and images of unknown classes."""
        labelled = cls.from_labels(domain, get_class_indices(domain.manifest, classes, allow_partial))
        if not is_known(labelled.true_labels, classes).any():
            raise InputError(f"No image of {domain.manifest.origin} is labelled with one of the model's classes.")
        return labelled

    @classmethod
    def from_labels(cls, domain: Domain, manifest_labels: Tensor) -> "LabelledDomain":
        return cls(domain, manifest_labels[domain.manifest_indices].to(domain.images.device))

    def select_subset(self, mask: Tensor) -> "LabelledDomain":
        return LabelledDomain(self.domain.select_subset(mask), self.true_labels[mask])

    @property
    def fingerprint(self) -> str:
        return compute_digest(self.domain.fingerprint, self.true_labels.tolist())

    @property
    def images(self) -> Images:
        return self.domain.images


def warn_if_accuracy_suspicious(predictions: Tensor, true_labels: Tensor, classes: list[str]) -> None:
    known_mask = is_known(true_labels, classes)
    if warning := get_accuracy_warning(predictions[known_mask], true_labels[known_mask], classes):
        log.warning(warning)
