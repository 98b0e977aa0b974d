"""Checks for input errors that are detectable only from pixel values or accuracy."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from sfda.data.images import Images
from sfda.evaluation.scores import compute_scores
from sfda.runtime.errors import InputError, format_truncated_list

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 32
_MIN_IMAGE_COUNT = 16  # with fewer, neither check can distinguish an input error from sampling noise
_MAX_BLANK_RANGE = 16  # of pixel values, out of 255


def check_blank_images(images: Images, origin: str) -> None:
    """Raise InputError if an evenly spaced sample of `images` is blank. Warn if over a quarter of it is."""
    if len(images) < _MIN_IMAGE_COUNT:
        return
    sample = images.rows[:: len(images) // _SAMPLE_SIZE + 1]
    ((pixels, rows),) = images.store.fetch_rows(sample[None])
    minima, maxima = pixels[rows].flatten(1, 2).aminmax(dim=1)
    if (maxima.amax(0) - minima.amin(0)).max() <= _MAX_BLANK_RANGE:
        raise InputError(
            f"The images of {origin} are blank: their values range only from {minima.min()} to {maxima.max()} of 255. "
            "If they are masks, or were saved without scaling, save them again with the full range; "
            "if they have more than 8 bits, check --preprocess white."
        )
    blank_fraction = ((maxima - minima).amax(1) <= _MAX_BLANK_RANGE).float().mean()
    if blank_fraction > 1 / 4:
        log.warning("About %.0f%% of the images of %s are blank.", 100 * blank_fraction, origin)


def get_accuracy_warning(predictions: Tensor, true_labels: Tensor, classes: Sequence[str]) -> str:
    """Return a warning if another order of `classes` would score far higher or accuracy is at chance, else ""."""
    predictions, true_labels = predictions.cpu(), true_labels.cpu()
    present_count = len(true_labels.unique())
    if len(true_labels) < _MIN_IMAGE_COUNT or present_count < 2:
        return ""
    # Use the class mean, since always predicting the majority class can have a high overall accuracy.
    accuracy = compute_scores(predictions, true_labels, classes)["class_mean"]
    remapped = torch.empty_like(predictions)
    for fold in (0, 1):  # cross-validated, or remapping would always gain with few images and many classes
        mapping = _fit_class_mapping(predictions[1 - fold :: 2], true_labels[1 - fold :: 2], len(classes))
        remapped[fold::2] = mapping[predictions[fold::2]]
    remapped_accuracy = compute_scores(remapped, true_labels, classes)["class_mean"]
    if remapped_accuracy > max(2 * accuracy, accuracy + 25, 100 / present_count + 20):
        pairs = enumerate(_fit_class_mapping(predictions, true_labels, len(classes)).tolist())
        confusions = [f"{classes[output]} for {classes[label]}" for output, label in pairs if label != output]
        swaps = format_truncated_list(confusions, 3)
        return (
            f"The model's class-mean accuracy is {accuracy:.1f}%, and would be {remapped_accuracy:.1f}% with its class "
            f"names in another order: it predicts {swaps}. Check the order of --classes, and the labels."
        )
    if accuracy <= min(125 / len(classes), 100 / len(classes) + 5):
        return (
            f"The model's class-mean accuracy is {accuracy:.1f}%, and chance is {100 / len(classes):.1f}%. "
            "Check --preprocess, --classes and the labels."
        )
    return ""


def _fit_class_mapping(predictions: Tensor, true_labels: Tensor, class_count: int) -> Tensor:
    """Map each predicted class to the most frequent true class among its images."""
    pairs, counts = (predictions * class_count + true_labels).unique(return_counts=True)
    mapping = list(range(class_count))
    for pair in pairs[counts.argsort(stable=True)].tolist():
        mapping[pair // class_count] = pair % class_count
    return torch.tensor(mapping)
