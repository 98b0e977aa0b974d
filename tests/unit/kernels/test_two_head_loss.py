import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numerics import assert_near, class_counts, dtypes, make_leaf_pair, move_to_device, seeds
from sfda.kernels.two_head_loss import LossWeights, two_head_loss_reference, two_head_loss_triton

weights = st.builds(
    LossWeights, st.sampled_from([0, 0.1]), st.sampled_from([0, 0.32, -0.32]), st.sampled_from([0, 0.05])
)


@pytest.mark.triton
@settings(max_examples=50)
@given(st.sampled_from([1, 5, 37]), class_counts, dtypes, weights, st.booleans(), st.booleans(), seeds)
def test_kernel_matches_float64(device, batch_size, class_count, dtype, weights, has_labels, has_teacher, seed):
    torch.manual_seed(seed)
    logits, exact = make_leaf_pair((3 * torch.randn(2, batch_size, class_count)).to(dtype), device)
    labels = torch.randint(class_count, (batch_size,)) if has_labels else None
    teacher = (3 * torch.randn(2, batch_size, class_count)).softmax(2) if has_teacher else None
    loss = two_head_loss_triton(logits, weights, *move_to_device(device, labels, teacher))
    expected = two_head_loss_reference(exact, weights, labels, teacher)
    (3 * loss).backward()
    (3 * expected).backward()
    torch.testing.assert_close(loss.cpu().double(), expected, rtol=1e-4, atol=1e-5)
    assert_near(logits.grad, exact.grad, dtype)


@pytest.mark.parametrize(
    "compute_loss", [two_head_loss_reference, pytest.param(two_head_loss_triton, marks=pytest.mark.triton)]
)
@pytest.mark.parametrize("extreme", [1e4, math.inf])
def test_extreme_half_precision_logits_stay_finite(device, compute_loss, extreme):
    logits = torch.tensor([[[extreme, 0, 0]], [[0, -extreme, 0]]], dtype=torch.half, device=device, requires_grad=True)
    loss = compute_loss(
        logits, LossWeights(1, 1, 1), *move_to_device(device, torch.tensor([1]), torch.eye(3)[:2, None])
    )
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


def test_each_term_matches_its_closed_form():
    logits = torch.tensor([[[0.8, 0.2]], [[0.4, 0.6]]]).log()
    teacher = torch.tensor([[[0.5, 0.5]], [[0.9, 0.1]]])
    reverse = -math.log(0.5001) - 0.4 * math.log(0.9001) - 0.6 * math.log(0.1001)
    assert two_head_loss_reference(logits, LossWeights(), torch.tensor([0])).item() == pytest.approx(
        -math.log(0.8 * 0.4)
    )
    assert two_head_loss_reference(logits, LossWeights(reverse=1), teacher=teacher).item() == pytest.approx(reverse)
    assert two_head_loss_reference(logits, LossWeights(disparity=1)).item() == pytest.approx(0.8 * 0.6 + 0.2 * 0.4)
    assert two_head_loss_reference(logits, LossWeights(diversity=2)).item() == pytest.approx(
        -math.log(0.8 * 0.2 * 0.4 * 0.6), abs=1e-4
    )
