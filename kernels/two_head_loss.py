"""Every loss of D-MCD's two heads, with the gradient computed in the same launch. With p and p' the heads' softmaxes:

    cross-entropy          sum over heads of the batch mean of -log p[label]
    reverse cross-entropy  sum over heads of the batch mean of -sum_c p_c log(q_c + 1e-4)     (eq. 3)
    disparity              the batch mean of 1 - <p, p'>                                      (CDD)
    diversity              sum over heads of the class mean of -log(batch mean of p_c + 1e-6)

The last three depend on the logits z only through p: with g = dloss/dp, dloss/dz = p * (g - <p, g>).
Cross-entropy adds (p - onehot) / batch.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sfda.kernels.dispatch import dispatch
from sfda.kernels.softmax import MAX_LOGIT, compute_log_softmax, has_short_rows, masked_log_softmax, masked_softmax
from sfda.kernels.triton_compat import tl, triton

TEACHER_EPS = tl.constexpr(1e-4)
MEAN_EPS = tl.constexpr(1e-6)


class LossWeights(NamedTuple):
    reverse: float = 0.0
    disparity: float = 0.0
    diversity: float = 0.0


def two_head_loss_reference(
    logits: Tensor, weights: LossWeights, labels: Tensor | None = None, teacher: Tensor | None = None
) -> Tensor:
    """Return the loss for `logits` and `teacher` (q) [2, batch, classes]. `labels` add cross-entropy with weight 1."""
    log_p = compute_log_softmax(logits)
    p = log_p.exp()
    loss: Tensor = weights.disparity * (1 - (p[0] * p[1]).sum(1)).mean()
    loss = loss - weights.diversity * (p.mean(1) + MEAN_EPS.value).log().mean(1).sum()
    if teacher is not None:
        loss = loss - weights.reverse * (p * (teacher + TEACHER_EPS.value).log()).sum(2).mean(1).sum()
    if labels is not None:
        loss = loss - log_p.gather(2, labels.expand(2, -1)[..., None]).mean(1).sum()
    return loss


@triton.jit
def _get_tile(BATCH_SIZE: tl.constexpr, CLASS_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Return the sample indices, class indices, offsets and mask of this program's tile [2, BLOCK_ROWS, BLOCK_SIZE]."""
    samples = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :, None]
    classes = tl.arange(0, BLOCK_SIZE)[None, None, :]
    offsets = (tl.arange(0, 2)[:, None, None] * BATCH_SIZE + samples) * CLASS_COUNT + classes
    return samples, classes, offsets, (samples < BATCH_SIZE) & (classes < CLASS_COUNT) & (offsets >= 0)


@triton.jit
def _two_head_softmax_kernel(
    logits_ptr,
    probabilities_ptr,
    BATCH_SIZE: tl.constexpr,
    CLASS_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    _, classes, offsets, mask = _get_tile(BATCH_SIZE, CLASS_COUNT, BLOCK_ROWS, BLOCK_SIZE)
    p = masked_softmax(tl.load(logits_ptr + offsets, mask, other=0.0), classes < CLASS_COUNT)
    tl.store(probabilities_ptr + offsets, p, mask)


@triton.jit
def _two_head_loss_kernel(
    logits_ptr,
    labels_ptr,
    teacher_ptr,
    means_ptr,
    losses_ptr,
    grad_ptr,
    reverse_weight,
    disparity_weight,
    diversity_weight,
    BATCH_SIZE: tl.constexpr,
    CLASS_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Write loss and gradient. Diversity needs the batch means of p in `means_ptr`, unless one tile holds the batch."""
    samples, classes, offsets, mask = _get_tile(BATCH_SIZE, CLASS_COUNT, BLOCK_ROWS, BLOCK_SIZE)
    class_mask = classes < CLASS_COUNT
    z = tl.load(logits_ptr + offsets, mask, other=0.0).to(tl.float32)
    log_p = masked_log_softmax(z, class_mask)
    p = tl.where(mask, tl.exp(log_p), 0.0)
    if means_ptr is None:
        mean = tl.sum(p, 1, keep_dims=True) / BATCH_SIZE + MEAN_EPS
    else:
        mean_ptrs = means_ptr + tl.arange(0, 2)[:, None, None] * CLASS_COUNT + classes
        mean = tl.load(mean_ptrs, class_mask, other=0.0) + MEAN_EPS

    other_p = tl.sum(p, 0, keep_dims=True) - p
    terms = -disparity_weight * p * other_p / 2  # each head contributes half of the product
    g = -disparity_weight * other_p - diversity_weight / (CLASS_COUNT * mean)
    if teacher_ptr is not None:
        q = tl.load(teacher_ptr + offsets, mask, other=1.0).to(tl.float32)
        reverse_grad = -reverse_weight * tl.log(q + TEACHER_EPS)
        terms += p * reverse_grad
        g += reverse_grad
    grad = p * (g - tl.sum(p * g, 2, keep_dims=True))
    if labels_ptr is not None:
        is_label = mask & (classes == tl.load(labels_ptr + samples, samples < BATCH_SIZE, other=0))
        terms -= tl.where(is_label, log_p, 0.0)
        grad += p - is_label.to(tl.float32)
    tl.store(grad_ptr + offsets, tl.where(tl.abs(z) > MAX_LOGIT, 0.0, grad / BATCH_SIZE), mask)
    batch_term = disparity_weight - diversity_weight * tl.sum(tl.where(class_mask, tl.log(mean), 0.0)) / CLASS_COUNT
    loss = tl.sum(terms) / BATCH_SIZE + tl.where(tl.program_id(0) == 0, batch_term, 0.0)
    tl.store(losses_ptr + tl.program_id(0), loss)


class _TwoHeadLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, weights: LossWeights, labels: Tensor | None, teacher: Tensor | None
    ) -> Tensor:
        _, batch_size, class_count = logits.shape
        block_size = triton.next_power_of_2(class_count)
        block_rows = min(triton.next_power_of_2(batch_size), max(1, 2048 // block_size))
        tile_count, constants = triton.cdiv(batch_size, block_rows), (batch_size, class_count, block_rows, block_size)
        losses, grad = (logits.new_empty(shape, dtype=torch.float32) for shape in (tile_count, logits.shape))
        inputs = [None if tensor is None else tensor.contiguous() for tensor in (logits, labels, teacher)]
        means = None
        if tile_count > 1 and weights.diversity:
            probabilities = torch.empty_like(grad)
            _two_head_softmax_kernel[tile_count,](inputs[0], probabilities, *constants, num_warps=8)
            means = probabilities.mean(1)
        _two_head_loss_kernel[tile_count,](*inputs, means, losses, grad, *map(float, weights), *constants, num_warps=8)
        ctx.save_for_backward(grad)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad_output, None, None, None


def two_head_loss_triton(
    logits: Tensor, weights: LossWeights, labels: Tensor | None = None, teacher: Tensor | None = None
) -> Tensor:
    return cast(Tensor, _TwoHeadLossFunction.apply(logits, weights, labels, teacher))


two_head_loss = dispatch(two_head_loss_reference, two_head_loss_triton, has_short_rows)
