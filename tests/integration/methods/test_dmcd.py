from functools import partial

import pytest

import sfda
from samples import SHORT_SETTINGS, adapt_to_last_epoch, has_equal_weights, select_subset
from sfda.api.demo import load_mnist_sample, load_uci_digits

adapt_with_dmcd = partial(adapt_to_last_epoch, method="dmcd")


@pytest.mark.long
def test_default_settings_gain_15_points_on_demo_from_single_head_model(model):
    adaptation = adapt_with_dmcd(model, load_uci_digits())
    assert adaptation.result["accuracy"] >= adaptation.result["source_only"] + 15
    assert adaptation.model.state_dict().keys() == model.state_dict().keys()


@pytest.fixture(scope="module")
def baseline_model(model_file, target):
    return adapt_with_dmcd(model_file, target, settings=SHORT_SETTINGS["dmcd"]).model


@pytest.mark.parametrize("ablation", [{"adaptation_epochs": 0}, {"matching": False}, {"strong_weak": False}], ids=str)
def test_ablation_changes_weights(model_file, target, baseline_model, ablation):
    ablated_model = adapt_with_dmcd(model_file, target, settings=SHORT_SETTINGS["dmcd"] | ablation).model
    assert not has_equal_weights(ablated_model, baseline_model)


def test_saved_output_ensemble_reproduces_reported_accuracy(target, tmp_path):
    source = select_subset(load_mnist_sample(), range(600))
    model = sfda.train(source, "digit-cnn-small", settings={"layout": "two-heads", "epochs": 5})
    settings = SHORT_SETTINGS["dmcd"] | {"output_ensemble": True}
    adaptation = adapt_with_dmcd(model, target, tmp_path, settings=settings, device="cpu")
    saved_model = sfda.load_model(tmp_path / "model.safetensors")
    assert 0 < saved_model.network.weights[1] <= 1
    assert sfda.evaluate(saved_model, target, device="cpu")["overall"] == adaptation.result["accuracy"]
