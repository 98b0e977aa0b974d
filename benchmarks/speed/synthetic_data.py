"""Synthetic image directories for the benchmarks."""

import numpy as np
from PIL import Image

from sfda.api.demo import load_mnist_sample


def write_images(directory, image_count, side=28, class_count=10):
    """Write noisy copies of the MNIST sample: greyscale PNGs, or colour JPEGs if `side` is above 28."""
    sample, rng = load_mnist_sample(), np.random.default_rng(0)
    for index in range(image_count):
        pixels, label = sample.image_sources[index % len(sample)], sample.labels[index % len(sample)]
        image = Image.fromarray(pixels ^ rng.integers(8, size=pixels.shape, dtype=np.uint8))
        if side > 28:
            texture = rng.integers(32, size=(side, side, 3), dtype=np.uint8)
            image = Image.fromarray(np.asarray(image.resize((side, side)).convert("RGB")) ^ texture)
        class_directory = directory / (label if class_count == 10 else str(index % class_count))
        class_directory.mkdir(parents=True, exist_ok=True)
        image.save(class_directory / f"{index}.{'jpg' if side > 28 else 'png'}")
    return directory
