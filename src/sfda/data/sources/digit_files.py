"""Readers for the file formats of the digit data sets. Every reader uses the digit as the label.

A reader takes a path and `is_test`, since some files hold both splits.
"""

import bz2
import gzip
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sfda.data.sources.directories import read_directory
from sfda.data.sources.list_files import read_list_file
from sfda.data.sources.manifest import ImageManifest


def read_idx(file: Path, is_test: bool) -> ImageManifest:
    """Read MNIST, plain or gzipped, with its labels in the file beside it."""
    files = (file, file.with_name(file.name.replace("images-idx3", "labels-idx1")))
    is_gzip = file.suffix == ".gz"
    images, labels = (gzip.decompress(path.read_bytes()) if is_gzip else path.read_bytes() for path in files)
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    return _build_manifest(file, is_test, pixels, np.frombuffer(labels, np.uint8, offset=8))


def read_libsvm(file: Path, is_test: bool) -> ImageManifest:
    """Read USPS with pixels in [-1, 1], labelled with the digit plus one."""
    from sklearn.datasets import load_svmlight_file

    with bz2.open(file) as stream:
        values, labels = load_svmlight_file(stream, n_features=256, zero_based=False)
    return _build_manifest(file, is_test, (values.toarray().reshape(-1, 16, 16) + 1) * 127.5, labels - 1)


def read_zip_codes(file: Path, is_test: bool) -> ImageManifest:
    """Read USPS as text: the digit, then its pixels in [-1, 1]."""
    table = np.loadtxt(file)
    return _build_manifest(file, is_test, (table[:, 1:].reshape(-1, 16, 16) + 1) * 127.5, table[:, 0])


def read_hdf5(file: Path, is_test: bool) -> ImageManifest:
    """Read USPS with pixels in [0, 1]."""
    import h5py

    with h5py.File(file) as content:
        split = content["test" if is_test else "train"]
        return _build_manifest(file, is_test, split["data"][:].reshape(-1, 16, 16) * 255, split["target"][:])


def read_mat(file: Path, is_test: bool) -> ImageManifest:
    """Read SVHN, Synthetic Digits, or a file of the Digit-Five bundle."""
    from scipy.io import loadmat

    content, split = loadmat(file), "test" if is_test else "train"
    if "X" in content:
        pixels, labels = np.moveaxis(content["X"], -1, 0), content["y"]
    elif "dataset" in content:
        unit_pixels, labels = content["dataset"][int(is_test)]
        pixels = unit_pixels[:, 0] * 255
    elif f"{split}_data" in content:
        pixels, labels = content[f"{split}_data"], content[f"{split}_label"]
    else:
        pixels = content[f"{split}_32" if f"{split}_32" in content else split]
        labels = content[f"label_{split}"].argmax(1)
    pixels = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
    return _build_manifest(file, is_test, pixels, labels % 10)  # SVHN labels the digit 0 as 10


def read_mnist_m(file: Path, is_test: bool) -> ImageManifest:
    """Read MNIST-M, where `mnist_m_train_labels.txt` lists the files of the directory `mnist_m_train`."""
    return read_list_file(file, file.with_name(file.name.removesuffix("_labels.txt")))


def read_dassl(directory: Path, is_test: bool) -> ImageManifest:
    """Read Dassl's layout, where `000001_7.jpg` has the label 7."""
    manifest = read_directory(directory)
    return replace(manifest, labels=manifest.labels or [Path(name).stem.rpartition("_")[2] for name in manifest.names])


_READERS = {
    "*-images-idx3-ubyte*": read_idx,
    "usps*.bz2": read_libsvm,
    "zip.t*": read_zip_codes,
    "usps.h5": read_hdf5,
    "*.mat": read_mat,
    "mnist_m_*_labels.txt": read_mnist_m,
    "train_images": read_dassl,
    "test_images": read_dassl,
}


def find_reader(path: Path) -> Callable[[Path, bool], ImageManifest] | None:
    return next((reader for pattern, reader in _READERS.items() if path.match(pattern)), None)


def _build_manifest(file: Path, is_test: bool, pixels: NDArray[Any], labels: NDArray[Any]) -> ImageManifest:
    if len(pixels) != labels.size:
        raise ValueError(f"the file has {len(pixels)} images but {labels.size} labels")
    pixels = pixels if pixels.dtype == np.uint8 else pixels.round().clip(0, 255).astype(np.uint8)
    origin = f"{file.resolve()} ({'test' if is_test else 'training'} split)"
    return ImageManifest.from_arrays(origin, pixels, labels.ravel().astype(int))
