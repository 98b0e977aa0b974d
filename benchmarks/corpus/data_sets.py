"""The data sets of the scenario corpus, their splits and their source models."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

import sfda
from sfda.benchmarks.datasets.layouts import find_domain
from sfda.benchmarks.suite import Suite
from sfda.data.labels.class_indices import get_class_names
from sfda.evaluation.domain import Domain
from sfda.evaluation.labelled_domain import LabelledDomain
from sfda.methods.source import resolve_training_settings, train_source
from sfda.models.architectures import get_default_preprocessing, get_recipe_tags
from sfda.models.io.model_file import save_model
from sfda.runtime.devices import DeviceContext
from sfda.training.run import RunContext

SOURCE_TRAINING = {"epochs": 3, "optimiser.lr": 2e-4, "optimiser.head_lr": 2e-3, "optimiser.schedule": "cosine"}


class DomainSplits(NamedTuple):
    classes: list[str]
    target: LabelledDomain
    unseen: LabelledDomain  # never adapted to
    training: LabelledDomain  # of this domain's source model
    is_target_held_out: bool  # from `training`; a small domain trains on all its images


@dataclass(frozen=True)
class DataSet:
    name: str
    domains: dict[str, int]
    headline: list[str] = field(default_factory=list)  # targets of the first domain that are among "the seven"
    german: list[str] = field(default_factory=list)
    tasks: str = "single-source"
    protocols: str = "all"
    arch: str = "resnet18.tv_in1k"
    training_count: int = 600
    flip: bool = True

    @property
    def is_digits(self):
        return "digits" in get_recipe_tags(self.arch)

    def load_domain(self, name, data_root):
        suite, preprocessing = Suite.load(self.name), get_default_preprocessing(self.arch)
        files = find_domain(suite, name, data_root) or find_domain(suite, name, data_root / "shifts")
        if not files:
            raise SystemExit(f"The domain {name} of {self.name} is not in {data_root}.")
        if not self.is_digits:
            preprocessing = preprocessing.apply_overrides({"resize": 112, "size": 112})
        manifest = files.read_manifest(0)
        classes = get_class_names(manifest)
        domain = Domain.from_manifest(manifest, preprocessing, DeviceContext.from_options())
        labelled, indices = LabelledDomain.from_domain(domain, classes), torch.arange(len(domain))
        target_count = min(self.domains[name], 3 * len(domain) // 4)
        training_start = target_count + 100 if len(domain) - target_count >= 600 else 0
        ranges = (0, target_count), (target_count, 300), (training_start, self.training_count)
        parts = [labelled.select_subset((start <= indices) & (indices < start + count)) for start, count in ranges]
        return DomainSplits(classes, *parts, is_target_held_out=training_start > 0)

    def load_source_model(self, name, splits, corpus):
        """Load the source model of the domain `name` from the directory `corpus`, training it if it is missing."""
        path, training = corpus / "models" / self.name / f"{name}.safetensors", splits.training
        if not path.exists():
            overrides = {} if self.is_digits else SOURCE_TRAINING | {"views.flip": self.flip}
            settings = resolve_training_settings(get_recipe_tags(self.arch), overrides)
            arguments = self.arch, splits.classes, training.images, training.true_labels, settings, RunContext(0)
            save_model(train_source(*arguments), path)
        return sfda.load_model(path)


DATA_SETS = {
    name: DataSet(name, **entry)
    for name, entry in tomllib.loads(Path(__file__).with_name("corpus.toml").read_text("utf-8")).items()
}
