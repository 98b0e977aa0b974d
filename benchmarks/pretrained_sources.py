"""Pretrained source models, such as a paper's, that a sweep loads instead of training."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from sfda.data.labels.class_indices import normalise_class_name
from sfda.data.preprocessing import Preprocessing
from sfda.models.classifier import Classifier
from sfda.models.io import external, model_file, shot_files
from sfda.runtime.errors import InputError, format_truncated_list


@dataclass(frozen=True)
class PretrainedSource:
    path: Path
    arch: str
    preprocessing: Preprocessing
    fingerprint: str
    classes: list[str] = field(repr=False)

    @classmethod
    def from_path(cls, path: Path, arch: str, classes: list[str], preprocessing: Preprocessing) -> "PretrainedSource":
        """Describe the model at `path`. An sfda model file overrides the suite's `arch` and `preprocessing`."""
        model = _load_classifier(path, arch, classes, preprocessing)
        return cls(path.absolute(), model.arch, model.preprocessing, model.compute_fingerprint(), classes)

    def load_classifier(self) -> Classifier:
        model = _load_classifier(self.path, self.arch, self.classes, self.preprocessing)
        if model.compute_fingerprint() != self.fingerprint:
            raise InputError(f"{self.path} has changed since this job was planned. Run the sweep again.")
        return model


def _load_classifier(path: Path, arch: str, classes: list[str], preprocessing: Preprocessing) -> Classifier:
    if not (path.is_file() or shot_files.find_files(path)):
        raise InputError(f"There is no source model {path}.")
    with torch.random.fork_rng([]):
        if not model_file.is_sfda_model_file(path):
            return external.load_from_file(path, arch, classes, preprocessing.model_dump())
        model = model_file.load_model(path)
    if list(map(normalise_class_name, model.classes)) != list(map(normalise_class_name, classes)):
        actual, expected = format_truncated_list(model.classes), format_truncated_list(classes)
        raise InputError(f"{path} has the classes {actual}, but the suite has {expected}.")
    return model.wrap_network(model.network, classes)
