import pytest
import torch

from sfda.evaluation.sanity_checks import get_accuracy_warning


def sample_predictions(class_count, image_count, accuracy):
    """Return predictions and true labels. A fraction `accuracy` of the predictions is copied, and the rest random."""
    generator = torch.Generator().manual_seed(0)
    true_labels, random_labels = torch.randint(class_count, (2, image_count), generator=generator)
    return true_labels.where(torch.rand(image_count, generator=generator) < accuracy, random_labels), true_labels


def get_warning(predictions, true_labels, class_count):
    return get_accuracy_warning(predictions, true_labels, [f"c{index}" for index in range(class_count)])


@pytest.mark.parametrize(("class_count", "image_count"), [(2, 40), (10, 100), (100, 1000)])
def test_permuted_classes_trigger_the_order_warning(class_count, image_count):
    predictions, true_labels = sample_predictions(class_count, image_count, 0.8)
    assert get_warning(predictions, true_labels, class_count) == ""
    assert "in another order: it predicts c0 for c" in get_warning(
        (predictions + 1) % class_count, true_labels, class_count
    )


@pytest.mark.parametrize(("class_count", "image_count"), [(2, 400), (10, 1000), (1000, 300)])
def test_uninformative_predictions_do_not_trigger_the_order_warning(class_count, image_count):
    predictions, true_labels = sample_predictions(class_count, image_count, 0)
    for uninformative in (predictions, torch.zeros_like(true_labels)):
        assert "order" not in get_warning(uninformative, true_labels, class_count)


def test_constant_prediction_of_the_majority_class_is_at_chance():
    assert "chance is 50.0%" in get_warning(torch.zeros(100).long(), (torch.arange(100) >= 90).long(), 2)
