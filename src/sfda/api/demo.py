"""A small end-to-end example: `demo`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sfda.api.adaptation import RESULT_FILES, Adaptation, adapt
from sfda.api.output_directory import OutputDirectory
from sfda.api.training import train
from sfda.data.sources.manifest import ImageManifest
from sfda.runtime.settings import Overrides
from sfda.training.run import Epoch, log_epoch


def load_mnist_sample() -> ImageManifest:
    """Load the bundled MNIST sample. See mnist_sample.txt for its attribution and licence."""
    with np.load(Path(__file__).with_name("mnist_sample.npz")) as sample:
        return ImageManifest.from_arrays("the MNIST sample", sample["images"], sample["labels"])


def load_uci_digits() -> ImageManifest:
    """Load the 1,797 handwritten digits of Alpaydin and Kaynak that are bundled with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    return ImageManifest.from_arrays("the UCI digits", pixels, digits.target)


def demo(
    out: Path | str | None = None,
    *,
    method: str = "consensus",
    settings: Overrides | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    observer: Callable[[Epoch], None] = log_epoch,
) -> Adaptation:
    """Train on a sample of MNIST, then adapt to the UCI digits. Needs no download and no GPU."""
    if out:
        OutputDirectory(Path(out), overwrite).check_writable(RESULT_FILES)
    run_options: dict[str, Any] = {"seed": seed, "device": device, "observer": observer}
    source = train(load_mnist_sample(), "digit-cnn-small", **run_options)
    return adapt(source, load_uci_digits(), out, method=method, settings=settings, overwrite=overwrite, **run_options)
