import pytest
import torch
from PIL import Image

import sfda
from samples import SHORT_SETTINGS, adapt_to_last_epoch, has_equal_weights, select_subset
from sfda.api.demo import load_mnist_sample, load_uci_digits


@pytest.mark.long
def test_csf_retains_more_source_accuracy_than_nel(tmp_path):
    """Compare sums over three seeds, since the order of the two methods varies between seeds."""
    mnist, target = load_mnist_sample(), select_subset(load_uci_digits(), range(600))
    source_test_set = select_subset(mnist, range(2000, 3000))
    model = sfda.train(select_subset(mnist, range(2000)), "digit-cnn-small", settings={"epochs": 8})
    csf_settings, nel_settings = {"epochs": 8, "synthesis.per_class": 8}, {"epochs": 8, "final.optimiser.head_lr": 0}
    retention_gains, target_gains = [], []
    for seed in range(3):
        output_directory = tmp_path / str(seed)
        csf = adapt_to_last_epoch(
            model, target, output_directory, method="csf", settings=csf_settings, seed=seed, report=False
        )
        nel = adapt_to_last_epoch(model, target, method="nel", settings=nel_settings, seed=seed)
        csf_accuracy, nel_accuracy = (sfda.evaluate(each.model, source_test_set)["overall"] for each in (csf, nel))
        retention_gains.append(csf_accuracy - nel_accuracy)
        target_gains.append(csf.result["accuracy"] - csf.result["source_only"])
    assert sum(retention_gains) > 0
    assert sum(target_gains) > 0
    assert len(list(output_directory.glob("synthetic/*/*.png"))) == 80
    with Image.open(output_directory / "synthetic.png") as contact_sheet:
        assert contact_sheet.height > 10 * 96


def test_synthesis_reduces_statistics_loss_and_head_stays_frozen(model, target, tmp_path):
    original, settings = model.clone(), SHORT_SETTINGS["csf"] | {"synthesis.steps": 150, "synthesis.max_chunk": 20}
    adaptation = adapt_to_last_epoch(model, target, tmp_path, method="csf", settings=settings, report=False)
    statistics_losses = adaptation.history["statistics"].dropna()
    assert statistics_losses.iloc[-1] < statistics_losses.iloc[0]
    assert has_equal_weights(adaptation.model.get_heads()[0], model.get_heads()[0])
    assert not any(map(torch.equal, adaptation.model.backbone_parameters(), model.backbone_parameters()))
    assert has_equal_weights(model, original)
    class_count = len(list(tmp_path.glob("synthetic/*")))  # classes with at least one pseudo-label
    assert len(list(tmp_path.glob("synthetic/*/*.png"))) == 2 * class_count > 10
    with Image.open(tmp_path / "synthetic.png") as contact_sheet:
        assert contact_sheet.height > class_count * 96


@pytest.mark.parametrize("overrides", [{}, {"synthesis.start": "noise"}, {"synthesis.tv_form": "printed"}], ids=str)
def test_synthesis_skips_classes_without_images(model, target, tmp_path, overrides):
    settings = SHORT_SETTINGS["csf"] | overrides
    adaptation = adapt_to_last_epoch(model, select_subset(target, range(4)), tmp_path, method="csf", settings=settings)
    assert "nothing was synthesised" in adaptation.result["notes"][0]
    assert 2 <= len(list(tmp_path.glob("synthetic/*/*.png"))) <= 4
