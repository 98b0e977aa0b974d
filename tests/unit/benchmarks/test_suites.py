"""The built-in suites, on a miniature copy of each of their layouts."""

import gzip
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import layouts
import sfda
from layouts import CROPPED_PIXELS, DIGITS, LAYOUTS, PIXELS, RGB_PIXELS, write_layout
from sfda.benchmarks.datasets.layouts import find_domain
from sfda.benchmarks.suite import SUITES_DIRECTORY, TASK_GROUPS, Suite
from sfda.data.augmentation import Augmentation

SUITE_NAMES = sorted(file.stem for file in SUITES_DIRECTORY.glob("*.toml"))


@pytest.mark.parametrize(
    ("write_files", "domains"),
    [
        (layouts.write_idx, ["mnist"]),
        (partial(layouts.write_idx, suffix=".gz", compress=gzip.compress), ["mnist"]),
        (layouts.write_libsvm, ["usps"]),
        (layouts.write_zip_codes, ["usps"]),
        (layouts.write_hdf5, ["usps"]),
        (layouts.write_svhn, ["svhn"]),
        (partial(layouts.write_svhn, prefix="synth_"), ["syn"]),
        (layouts.write_mnist_m, ["mnist_m"]),
        (layouts.write_digit_five, ["mnist", "mnist_m", "svhn", "syn", "usps"]),
        (layouts.write_dassl, ["usps"]),
    ],
)
def test_every_digit_format_gives_the_same_pixels_and_labels(tmp_path, write_files, domains):
    write_files(tmp_path)
    suite = Suite.load("digit5")
    assert [name for name in suite.domains if find_domain(suite, name, tmp_path)] == domains
    for name in domains:
        for split in (0, 1):
            manifest = find_domain(suite, name, tmp_path).read_manifest(split, suite.classes)
            images = [
                source if isinstance(source, np.ndarray) else Image.open(source) for source in manifest.image_sources
            ]
            assert manifest.labels == DIGITS.labels
            assert any(np.array_equal(np.stack(images), expected) for expected in (PIXELS, CROPPED_PIXELS, RGB_PIXELS))


@pytest.mark.parametrize(("suite", "layout"), [(suite, layout) for suite in LAYOUTS for layout in LAYOUTS[suite]])
def test_every_layout_is_found(tmp_path, suite, layout):
    write_layout(tmp_path / "data", suite, layout)
    report = sfda.check_data(suite, tmp_path / "data")
    assert set(report["state"]) == {"partial"}
    assert set(report["domain"]) == set(Suite.load(suite).domains)
    assert set(report["images"]) <= {20, 40}


def test_suites_define_the_expected_tasks():
    suites = map(Suite.load, SUITE_NAMES)
    assert {suite.name: [len(suite.select_tasks([group])) for group in TASK_GROUPS] for suite in suites} == {
        "digit5": [5, 5, 0],
        "pacs": [12, 4, 2],
        "visda-c": [1, 0, 0],
        "domainnet": [0, 6, 0],
        "domainnet-126": [7, 0, 0],
        "office31": [6, 0, 0],
        "office-home": [12, 0, 0],
        "blood-cells": [4, 0, 0],
        "aerial": [2, 0, 0],
        "plant-disease": [2, 0, 0],
        "steel-defects": [2, 0, 0],
        "traffic-signs": [2, 0, 0],
        "waste": [2, 0, 0],
    }


@pytest.mark.parametrize("name", [name for name in SUITE_NAMES if name != "digit5"])
def test_stored_size_leaves_a_margin_for_random_crops(name):
    suite = Suite.load(name)
    preprocessing = sfda.Preprocessing(resize=suite.resize, size=suite.size, mean=0, std=1)
    transforms = Augmentation(shift=True, flip=True).sample_transforms(100, preprocessing, torch.device("cpu"))
    assert len(transforms.unique(dim=0)) > 90


def test_check_data_names_a_truncated_file(tmp_path):
    layouts.write_libsvm(tmp_path)
    (tmp_path / "usps.bz2").write_bytes((tmp_path / "usps.bz2").read_bytes()[:100])
    report = sfda.check_data("digit5", tmp_path).query("domain == 'usps'")
    assert report["state"].tolist() == ["damaged", "partial"]
    assert "usps.bz2 is damaged" in report["where"].iloc[0]
