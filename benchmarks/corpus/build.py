"""Store the logits and features of every case of the scenario corpus. Existing cases are skipped.

python build.py DATA CORPUS [DATA_SET ...]
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import ImageEnhance

import sfda
from data_sets import DATA_SETS
from sfda.algorithms.class_prompts import build_prompts
from sfda.algorithms.guide_encoder import SIGLIP, Guide
from sfda.algorithms.initial_predictions import compute_initial_predictions
from sfda.benchmarks.datasets.protocols import select_indices
from sfda.benchmarks.suite import Suite
from sfda.data.decode.decoding import make_thumbnail
from sfda.data.sources.manifest import ImageManifest
from sfda.evaluation.domain import Domain
from sfda.runtime.devices import DeviceContext
from sfda.runtime.files import write_atomically
from sfda.training.run import RunContext

MAX_SUBSET_SIZE = 120
DIGIT_METHODS = ("consensus", "shot")  # digit networks have no guide, and are small enough to train for each case


def iter_subsets(source, target, labels, has_protocols):
    """Yield the name and image indices of each case. `labels` are the class names of the target's images."""
    yield "whole", list(range(MAX_SUBSET_SIZE if source == target else len(labels)))
    if not has_protocols:
        return
    seed_counts = (
        {"tail": 1, "dominant": 1} if source == target else {"tail": 1, "half": 1, "dominant": 2, "one-class": 2}
    )
    for protocol, seed_count in seed_counts.items():
        for seed in range(seed_count):
            indices = select_indices(protocol, labels, f"{seed} {source} {target} {protocol}")
            yield f"{protocol}{seed}", indices[:MAX_SUBSET_SIZE]
    if source != target:
        yield "few", list(range(len(labels) - 40, len(labels)))
        by_class = [[index for index, label in enumerate(labels) if label == name] for name in sorted(set(labels))]
        negatives, positives, *_ = sorted(by_class, key=len, reverse=True)
        if len(negatives := negatives[:100]) >= 30:
            yield "rare-positive", sorted(negatives + positives[: max(3, len(negatives) // 19)])


def make_frames(image_source, count, generator):
    """Return `count` near-duplicates of an image, like consecutive video frames."""
    image, frames = make_thumbnail(image_source, 256, None).convert("RGB"), []
    for _ in range(count):
        left, top = (generator.uniform(0, 0.04) * side for side in image.size)
        frame = image.crop((left, top, left + 0.96 * image.width, top + 0.96 * image.height))
        frames.append(np.asarray(ImageEnhance.Brightness(frame).enhance(generator.uniform(0.95, 1.05))))
    return frames


def iter_cases(data_set, source, target, splits, junk):
    """Yield the name, image sources and labels of each case. Junk has the label `len(classes)`."""
    sources = splits.target.domain.get_unlabelled_manifest().image_sources
    labels, domains = splits.target.true_labels.tolist(), list(data_set.domains)
    has_protocols = data_set.protocols == "all" or target == domains[(domains.index(source) + 1) % len(domains)]
    for name, indices in iter_subsets(source, target, [splits.classes[label] for label in labels], has_protocols):
        if len(indices) >= 10:
            yield name, [sources[index] for index in indices], [labels[index] for index in indices]
    if data_set.is_digits and source != target:  # more cases, since trained candidates are rare in the corpus
        for index, part in enumerate((slice(250), slice(250, None))):
            yield f"sample{index}", sources[part], labels[part]
        for seed in range(1, 5):  # balancing can split the large classes of a long tail
            indices = select_indices("tail", [splits.classes[label] for label in labels], f"{seed} {source} {target}")
            yield f"tail{seed}", [sources[index] for index in indices], [labels[index] for index in indices]
    if has_protocols and source != target and not data_set.is_digits and not data_set.name.startswith("office"):
        yield "junk", sources[:100] + junk, labels[:100] + [len(splits.classes)] * len(junk)
    if target in data_set.headline and source == domains[0]:
        frames = [frame for image in sources[:5] for frame in make_frames(image, 6, random.Random(0))]
        yield "duplicates", sources[:60] + frames, labels[:60] + [label for label in labels[:5] for _ in range(6)]


def compute_case(data_set, model, image_sources, labels):
    device_context = DeviceContext.from_options()
    names = [str(index) for index in range(len(labels))]
    manifest = ImageManifest("corpus", names, image_sources, None, is_cached=False)
    domain = Domain.from_manifest(manifest, model.preprocessing, device_context)
    RunContext(0).seed_rng("statistics")
    initial = compute_initial_predictions(model.copy_to_device(device_context), domain.images)
    case = {"labels": torch.tensor(labels)[domain.manifest_indices], "logits": initial.logits}
    case["model_features"] = initial.features.half()
    if data_set.is_digits:
        for method in DIGIT_METHODS:
            predictions = sfda.adapt(model, manifest, method=method, select="last").predictions["label"]
            case[method] = torch.tensor([model.classes.index(name) for name in predictions])[domain.manifest_indices]
    else:
        features = Guide(SIGLIP).compute_features(domain.get_unlabelled_manifest(), domain.images, print)
        case["guide_features"] = features.half()
    return {name: tensor.cpu() for name, tensor in case.items()}


def embed_names(data_set, classes):
    generator = random.Random(data_set.name)
    codes = [f"{generator.choice('ABCDEFGHKM')}{generator.choice('PRSTVWXZ')}-{100 + 7 * index}" for index in range(30)]
    variants = {"names": classes, "german": data_set.german, "codes": codes[: len(classes)] * (len(classes) < 30)}
    prompts = {kind: build_prompts(names, "", {}) for kind, names in variants.items() if names}
    return {kind: Guide(SIGLIP).embed_prompts(texts, torch.device("cpu")) for kind, texts in prompts.items()}


def build_data_set(data_set, data_root, corpus):
    splits = {name: data_set.load_domain(name, data_root) for name in data_set.domains}
    junk = DATA_SETS["office-home"].load_domain("real_world", data_root).target.domain.get_unlabelled_manifest()
    suite, first = Suite.load(data_set.name), next(iter(splits))
    pairs = {(*task.sources, *task.targets) for task in suite.select_tasks([data_set.tasks])}
    pairs |= {(name, name) for name in splits if splits[name].is_target_held_out}
    for source, target in sorted(pair for pair in pairs if set(pair) <= set(splits)):
        model = data_set.load_source_model(source, splits[source], corpus)
        for name, image_sources, labels in iter_cases(
            data_set, source, target, splits[target], junk.image_sources[:14]
        ):
            if not (path := corpus / "cases" / data_set.name / f"{source}--{target}" / f"{name}.pt").exists():
                print(path, flush=True)
                with write_atomically(path) as temporary:
                    torch.save(compute_case(data_set, model, image_sources, labels), temporary)
    if not data_set.is_digits and not (path := corpus / "cases" / data_set.name / "names.pt").exists():
        torch.save(embed_names(data_set, splits[first].classes), path)


if __name__ == "__main__":
    with DeviceContext.from_options().activate():
        for data_set_name in sys.argv[3:] or DATA_SETS:
            build_data_set(DATA_SETS[data_set_name], Path(sys.argv[1]), Path(sys.argv[2]))
