"""Short accuracy tests of NEL, CSF-UDA and D-MCD, from MNIST to 600 UCI digits.

The weights differ between CPUs, as they do between seeds. The comments give the range over five pairs of source
and adaptation seeds, in percentage points, and each threshold is well outside its range.
"""

import pytest

import sfda
from samples import adapt_to_last_epoch, select_subset
from sfda.api.demo import load_mnist_sample, load_uci_digits

pytestmark = pytest.mark.xdist_group("accuracy")  # one process computes `nel_adaptation`


@pytest.fixture(scope="module")
def uci_digits():
    return select_subset(load_uci_digits(), range(600))


@pytest.fixture(scope="module")
def nel_adaptation(model_file, uci_digits):
    return adapt_to_last_epoch(model_file, uci_digits, method="nel", settings={"epochs": 10})


def test_nel_improves_target_accuracy(nel_adaptation):
    result = nel_adaptation.result
    assert result["refined_accuracy"] - result["source_only"] >= 8  # 14 to 19
    assert result["accuracy"] - result["source_only"] >= 10  # 17 to 21


def test_csf_improves_target_accuracy_and_retains_source_accuracy(model, uci_digits, nel_adaptation):
    # The larger lr, bn_weight and synthetic_ratio compensate for the few images and steps.
    synthesis = {"synthesis.per_class": 16, "synthesis.steps": 120, "synthesis.lr": 0.25, "synthesis.bn_weight": 10}
    settings = {"epochs": 10, "synthetic_ratio": 1} | synthesis
    adaptation = adapt_to_last_epoch(model, uci_digits, method="csf", settings=settings)
    assert adaptation.result["accuracy"] - adaptation.result["source_only"] >= 10  # 17 to 20

    source_images = select_subset(load_mnist_sample(), range(1000))  # of the source model's training set
    source_accuracy, csf_accuracy, nel_accuracy = (
        sfda.evaluate(each, source_images)["overall"] for each in (model, adaptation.model, nel_adaptation.model)
    )
    assert source_accuracy - csf_accuracy <= 18  # 5 to 11
    assert csf_accuracy - nel_accuracy >= 3  # 7 to 16


def test_dmcd_improves_target_accuracy(model, uci_digits):
    settings = {"epochs": 3, "adaptation_epochs": 1, "min_steps": 14}
    result = adapt_to_last_epoch(model, uci_digits, method="dmcd", settings=settings).result
    assert result["accuracy"] - result["source_only"] >= 10  # 17 to 24
