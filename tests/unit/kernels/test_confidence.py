import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numerics import assert_near, class_counts, dtypes, move_to_device, seeds
from sfda.kernels.confidence import (
    record_logits_reference,
    record_logits_triton,
    refine_labels_reference,
    refine_labels_triton,
)


@pytest.mark.triton
@given(st.integers(1, 4), st.integers(1, 9), class_counts, dtypes, seeds)
def test_record_logits_writes_one_slot_of_the_indexed_samples(
    device, member_count, batch_size, class_count, dtype, seed
):
    torch.manual_seed(seed)
    exact, slot, index = torch.randn(3, 11, class_count).double(), torch.randint(3, ()), torch.randperm(11)[:batch_size]
    logits, buffer = torch.randn(member_count, batch_size, class_count).to(dtype), exact.float().to(device)
    record_logits_triton(buffer, *move_to_device(device, slot, index, logits))
    record_logits_reference(exact, slot, index, logits)
    assert_near(buffer, exact)


@pytest.mark.triton
@given(st.sampled_from([1, 3, 10]), st.sampled_from([1, 5, 33]), class_counts, st.sampled_from([0.2, 0.9]), seeds)
def test_refine_labels_matches_float64(device, slot_count, sample_count, class_count, alpha, seed):
    torch.manual_seed(seed)
    buffer = 6 * torch.randn(sample_count, class_count) + torch.randn(slot_count, sample_count, class_count)
    labels = torch.where(
        torch.rand(sample_count) < 0.6, buffer.sum(0).argmax(1), torch.randint(class_count, (sample_count,))
    )
    actual = refine_labels_triton(*move_to_device(device, buffer, labels), alpha)
    exact = refine_labels_reference(buffer.double(), labels, alpha)
    assert_near(actual.probabilities, exact.probabilities)
    assert_near(actual.gamma, exact.gamma)
    assert actual.labels.tolist() == exact.labels.tolist()


@pytest.mark.parametrize(
    "refine_labels", [refine_labels_reference, pytest.param(refine_labels_triton, marks=pytest.mark.triton)]
)
def test_only_labels_less_probable_than_gamma_change(device, refine_labels):
    buffer = torch.tensor([[0.95, 0.05], [0.3, 0.7], [0.2, 0.8], [0.02, 0.98]]).log().repeat(1, 300, 1)
    refined = refine_labels(buffer.to(device), torch.zeros(1200, dtype=torch.long, device=device), 0.9)
    assert refined.gamma.item() == 0.25
    assert refined.labels.tolist() == [0, 0, 1, 1] * 300
