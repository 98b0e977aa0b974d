from functools import partial

import pytest

import sfda
from samples import SHORT_SETTINGS, adapt_to_last_epoch, has_equal_weights, select_subset
from sfda.api.demo import load_mnist_sample, load_uci_digits

adapt_with_nel = partial(adapt_to_last_epoch, method="nel")


@pytest.mark.long
def test_default_settings_reach_90_percent_on_demo(model):
    result = adapt_with_nel(model, load_uci_digits()).result
    assert min(result["refined_accuracy"], result["accuracy"]) >= 90 > result["source_only"]


@pytest.mark.long
def test_three_members_adapt_two_classes():
    source, target = (
        select_subset(manifest, [index for index, label in enumerate(manifest.labels) if label in "38"])
        for manifest in (load_mnist_sample(), load_uci_digits())
    )
    model = sfda.train(source, "digit-cnn-small")
    adaptation = adapt_with_nel(model, target, settings={"members": 3})
    assert adaptation.result["accuracy"] >= max(90, adaptation.result["source_only"])
    assert not has_equal_weights(adaptation.model, model)


def test_stalled_run_warns_and_returns_source_model(model, target, caplog):
    adaptation = adapt_with_nel(model, target, settings={"epochs": 1, "history": 10, "fresh_heads": True})
    assert adaptation.history["gamma"].tolist() == [0]
    assert "Gamma stayed at 0" in adaptation.result["notes"][0] in caplog.text
    assert has_equal_weights(adaptation.model, model)


@pytest.fixture(scope="module")
def baseline_history(model_file, target):
    return adapt_with_nel(model_file, target, settings=SHORT_SETTINGS["nel"]).history


@pytest.mark.parametrize(
    "ablation",
    [
        {"alpha": 0.8},
        {"members": 1, "residual_labels": 1},
        {"residual_labels": 5},
        {"disjoint_labels": False},
        {"different_views": False},
        {"online": False},
        {"max_class_weight": 0},
        {"fresh_heads": True},
    ],
    ids=str,
)
def test_ablation_changes_loss(model_file, target, baseline_history, ablation):
    history = adapt_with_nel(model_file, target, settings=SHORT_SETTINGS["nel"] | ablation).history
    assert history["loss"][2] != baseline_history["loss"][2]
    assert (history["relabelled"].sum() == 0) == ("online" in ablation) or "fresh_heads" in ablation
