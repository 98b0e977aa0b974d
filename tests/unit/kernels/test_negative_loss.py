import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numerics import assert_near, class_counts, dtypes, make_leaf_pair, move_to_device, seeds
from sfda.kernels.negative_loss import negative_loss_reference, negative_loss_triton, sample_residual_labels


def sample_inputs(batch_size, class_count):
    """Return random labels, keys and class weights."""
    return torch.randint(class_count, (batch_size,)), torch.randint(2**31, (batch_size,)), torch.rand(class_count) + 0.5


@pytest.mark.triton
@given(st.integers(1, 5), st.integers(1, 3), class_counts, dtypes, st.booleans(), st.sampled_from([0.1, 2, 5]), seeds)
def test_kernel_matches_float64(device, member_count, batch_size, class_count, dtype, disjoint, logit_scale, seed):
    torch.manual_seed(seed)
    logits, exact = make_leaf_pair((logit_scale * torch.randn(member_count, batch_size, class_count)).to(dtype), device)
    inputs, set_size = sample_inputs(batch_size, class_count), int(torch.randint(1, class_count, ()))
    loss = negative_loss_triton(logits, *move_to_device(device, *inputs), set_size, set_size * disjoint)
    expected = negative_loss_reference(exact, *inputs, set_size, set_size * disjoint)
    (3 * loss).backward()
    (3 * expected).backward()
    torch.testing.assert_close(loss.cpu().double(), expected, rtol=1e-4, atol=1e-6)
    assert_near(logits.grad, exact.grad, dtype)


@pytest.mark.parametrize(
    "compute_loss", [negative_loss_reference, pytest.param(negative_loss_triton, marks=pytest.mark.triton)]
)
@pytest.mark.parametrize("extreme", [1e4, math.inf, -math.inf])
def test_extreme_half_precision_logits_stay_finite(device, compute_loss, extreme):
    logits = torch.tensor([[[extreme, 0, 1], [extreme, extreme, -1e4], [extreme] * 3]], dtype=torch.half, device=device)
    loss = compute_loss(
        logits.requires_grad_(), *move_to_device(device, torch.tensor([2, 2, 2]), *sample_inputs(3, 3)[1:]), 2, 2
    )
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


@given(st.integers(1, 6), class_counts, seeds)
def test_residual_labels_exclude_the_label_and_overlap_minimally(member_count, class_count, seed):
    torch.manual_seed(seed)
    labels, keys, _ = sample_inputs(8, class_count)
    set_size = max(1, (class_count - 1) // member_count)
    mask = sample_residual_labels(labels, keys, member_count, class_count, set_size, set_size)
    assert (mask.sum(2) == set_size).all()
    assert not mask[:, range(8), labels].any()
    assert mask.sum(0).max() == math.ceil(member_count * set_size / (class_count - 1))
    shared_mask = sample_residual_labels(labels, keys, member_count, class_count, set_size, 0)
    assert (shared_mask == mask[0]).all()


def test_every_pair_of_residual_labels_is_equally_likely():
    keys = torch.randint(2**31, (30_000,), generator=torch.Generator().manual_seed(0))
    mask = sample_residual_labels(torch.zeros_like(keys), keys, 3, 10, 3, 3)[1, :, 1:].float()
    expected = torch.full((9, 9), 3 / 9 * 2 / 8).fill_diagonal_(3 / 9)
    torch.testing.assert_close(mask.T @ mask / len(keys), expected, rtol=0, atol=0.01)


def test_one_member_with_one_label_is_plain_negative_learning():
    logits = torch.tensor([[[0.8, 0.2]]]).log()
    loss = negative_loss_reference(logits, torch.tensor([0]), torch.tensor([5]), torch.tensor([3.0, 1.0]), 1, 1)
    assert loss.item() == pytest.approx(-3 * math.log(1 - 0.2))
