"""Continual source-free adaptation (CSF-UDA). docs/methods/csf.md has the citation and our choices.

NEL refines the pseudo-labels. Each class's most confident images are then optimised to match the source
model's BatchNorm statistics. The final model trains on target and synthetic images, to retain its source accuracy.
"""

import torch
from pydantic import Field

from sfda.algorithms.ranking import rank_within_class
from sfda.data.images import Images
from sfda.methods import nel
from sfda.methods.base import Adapted, Method, SyntheticImages
from sfda.methods.csf.synthesis import Synthesis, make_initial_pixels, synthesise_images
from sfda.models.classifier import Classifier
from sfda.runtime.errors import format_truncated_list
from sfda.runtime.settings import Recipe, merge_recipes
from sfda.training.optimiser import Optimisation
from sfda.training.run import RunContext
from sfda.training.supervised import Replay, Training, fit_classifier
from sfda.training.time_estimate import StageWorkload


class Csf(nel.Refinement):
    synthesis: Synthesis = Synthesis()
    synthetic_ratio: float = Field(default=0, ge=0, le=4)
    """Synthetic images per target image in a batch; 0 uses the ratio of the two sets' sizes."""
    final: Training = Training(epochs=200, optimiser=Optimisation(head_lr=0))


def adapt(model: Classifier, images: Images, settings: Csf, run: RunContext) -> Adapted:
    refined = nel.refine_source_labels(model, images, settings, run)
    if nel.has_stalled(run):
        return Adapted(model, refined.labels, [nel.STALLED_NOTE])

    entropy = torch.special.entr(refined.probabilities).sum(1)  # eq. 5.7
    rank, _ = rank_within_class(entropy, refined.labels)
    selected = (rank < settings.synthesis.per_class).nonzero()[:, 0]
    selected = selected[(refined.labels[selected] * len(images) + rank[selected]).argsort()]
    labels = refined.labels[selected]
    run.seed_rng("noise")
    initial_pixels = make_initial_pixels(images[selected], settings.synthesis)
    pixels = synthesise_images(model, initial_pixels, labels, settings.synthesis, images.device_context, run)

    training_mask = refined.get_training_mask(settings.alpha)
    ratio = settings.synthetic_ratio or len(selected) / int(training_mask.sum())
    uncropped = model.preprocessing.apply_overrides({"resize": model.preprocessing.size})
    synthetic = Images.from_pixels(pixels, uncropped, images.device_context)
    replay = Replay(synthetic, labels, max(1, round(ratio * settings.final.batch_size)))
    final_model, training_labels = model.clone(), refined.labels[training_mask]
    fit_classifier(final_model, images[training_mask], training_labels, settings.final, run, "final", replay)

    notes = []
    if absent_classes := [name for index, name in enumerate(model.classes) if index not in labels]:
        names = format_truncated_list(absent_classes)
        notes.append(f"No image was labelled {names}, so nothing was synthesised for those classes.")
    return Adapted(final_model, refined.labels, notes, synthetic=SyntheticImages(initial_pixels, pixels, labels.cpu()))


def estimate_work(settings: Csf, image_count: int, model: Classifier) -> dict[str, StageWorkload]:
    training_count = round(nel.TRAINING_FRACTION * image_count)
    synthetic_count = min(image_count, settings.synthesis.per_class * len(model.classes))
    final_count = training_count + (round(settings.synthetic_ratio * training_count) or synthetic_count)
    return {
        "refine": StageWorkload.from_epochs(image_count, settings.members * settings.epochs, settings.batch_size, 1),
        "synthesis": StageWorkload(settings.synthesis.steps * synthetic_count),
        "final": StageWorkload.from_epochs(final_count, settings.final.epochs, settings.final.batch_size),
    }


_FROZEN_HEAD = {"final.optimiser.head_lr": 0}
FAST: Recipe = merge_recipes(
    nel.FAST,
    {
        "all": {**_FROZEN_HEAD, "synthesis.steps": 1000, "synthesis.momentum": (0.5, 0.9), "synthetic_ratio": 0.5},
        "digits": {**_FROZEN_HEAD, "synthesis.steps": 300},
    },
)

RECIPES = {"fast": FAST, "paper": nel.PAPER}
METHOD = Method(Csf, RECIPES, adapt, needs_batch_norm=True, synthesises=True, work=estimate_work)
