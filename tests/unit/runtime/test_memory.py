"""Peak memory with thousands of classes, in units of one [images, classes] fp32 table."""

import pytest
import torch
from torch.profiler import profile

from sfda.data.images import Images
from sfda.data.preprocessing import Preprocessing
from sfda.kernels import confidence
from sfda.methods import nel
from sfda.models.classifier import Classifier
from sfda.runtime.errors import InputError
from sfda.training.inference import Predictions, compute_predictions, extract_features
from sfda.training.run import RunContext

IMAGE_COUNT, CLASS_COUNT = 2000, 20_000
TABLE_BYTES = 4 * IMAGE_COUNT * CLASS_COUNT
PREPROCESSING = Preprocessing(resize=64, size=64, mean=(0, 0, 0), std=(1, 1, 1))


@pytest.fixture(scope="module")
def wide_model():
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, CLASS_COUNT))
    return Classifier(network, list(map(str, range(CLASS_COUNT))), PREPROCESSING)


@pytest.fixture(scope="module")
def images(cpu):
    return Images.from_pixels(
        torch.randint(256, (IMAGE_COUNT, 1, 1, 3), dtype=torch.uint8).expand(-1, 64, 64, 3), PREPROCESSING, cpu
    )


def measure_peak_tables(function):
    """Return the peak memory that torch allocates during `function()`, in tables."""
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    memory_events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(memory_events, key=lambda event: event.start_ns())]
    return torch.tensor(sizes).cumsum(0).max().item() / TABLE_BYTES


def test_prediction_allocates_no_table_and_feature_extraction_one(wide_model, images):
    assert measure_peak_tables(lambda: compute_predictions(wide_model, images)) < 0.5
    assert 1 <= measure_peak_tables(lambda: extract_features(wide_model, images)) < 1.5


def test_batched_predictions_match_those_from_all_logits(wide_model, images):
    features, logits = extract_features(wide_model, images[:150], 70)
    predictions = compute_predictions(wide_model, images[:150], 70)
    assert all(map(torch.equal, predictions, Predictions.from_logits(features, logits)))
    assert (len(predictions.features), predictions.labels.tolist()) == (70, logits.softmax(1).argmax(1).tolist())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_non_finite_logit_is_rejected(value):
    with pytest.raises(InputError, match="not finite"):
        Predictions.from_logits(torch.zeros(2, 1), torch.tensor([[0, 1], [value, 1]]))


def test_label_refinement_allocates_one_table_and_checkpointing_none(tmp_path):
    buffer = torch.zeros(1, IMAGE_COUNT, CLASS_COUNT)
    assert (
        measure_peak_tables(lambda: confidence.refine_labels(buffer, torch.zeros(IMAGE_COUNT, dtype=torch.long), 0.9))
        < 1.5
    )
    run = RunContext(0, tmp_path, checkpoint_seconds=0)
    assert measure_peak_tables(lambda: list(run.epochs("stage", 1, buffer=buffer))) < 0.1
    (tmp_path / "stage.checkpoint").unlink()


def test_oversized_logit_history_is_rejected_with_its_cause(wide_model, images):
    labels, settings = torch.zeros(IMAGE_COUNT, dtype=torch.long), nel.Refinement(history=10**6)
    with pytest.raises(InputError, match=r"2,000 images by 20,000 classes need 160,000.2 GB.*history"):
        nel.Ensemble(wide_model, images, labels, settings)
    assert "buffer" not in nel.Ensemble(wide_model, images, labels, settings, record_logits=False).get_state()
