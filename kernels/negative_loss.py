"""NEL's ensemble negative loss (eq. 4.8), with the residual labels sampled on the device.

Each sample's key permutes the C - 1 classes other than its label. Member m takes `set_size` ranks starting
at `m * stride`, modulo C - 1: a stride of `set_size` gives disjoint sets until the classes are exhausted,
and a stride of 0 gives every member the same set.

    loss = sum over members of the batch mean of  -weight[label] / set_size * sum_{c in set} log(1 - p_c)
"""

from typing import Any, cast

import torch
from torch import Tensor

from sfda.kernels.dispatch import dispatch
from sfda.kernels.softmax import MAX_LOGIT, compute_softmax, has_short_rows, masked_softmax
from sfda.kernels.triton_compat import tl, triton

MIN_COMPLEMENT = tl.constexpr(1e-5)  # the lower bound on 1 - p, as in NLNL
# Odd multipliers make the hash a bijection on 32 bits, so no two classes collide.
CLASS_MULTIPLIER = tl.constexpr(0x61C88647)
MIX_MULTIPLIER = tl.constexpr(0x045D9F3B)


def sample_residual_labels(
    labels: Tensor, keys: Tensor, member_count: int, class_count: int, set_size: int, stride: int
) -> Tensor:
    """Return a bool mask [members, batch, classes] of the residual labels."""
    classes = torch.arange(class_count, device=labels.device)
    hashes = (keys[:, None] + classes * CLASS_MULTIPLIER.value) & 0xFFFFFFFF
    for _ in range(2):
        hashes = ((hashes >> 16) ^ hashes) * MIX_MULTIPLIER.value & 0xFFFFFFFF
    is_label = classes == labels[:, None]
    rank: Tensor = ((hashes >> 16) ^ hashes).masked_fill(is_label, 1 << 32).argsort().argsort()
    first_rank = torch.arange(member_count, device=labels.device)[:, None, None] * stride
    return (rank - first_rank).remainder(class_count - 1).lt(set_size).logical_and(~is_label)


def negative_loss_reference(
    logits: Tensor, labels: Tensor, keys: Tensor, weights: Tensor, set_size: int, stride: int
) -> Tensor:
    """`logits` is [members, batch, classes], `labels` and the 31-bit `keys` are [batch], `weights` is [classes]."""
    member_count, batch_size, class_count = logits.shape
    is_residual = sample_residual_labels(labels, keys, member_count, class_count, set_size, stride)
    terms = -(1 - compute_softmax(logits)).clamp_min(MIN_COMPLEMENT.value).log() * is_residual
    return (terms.sum(-1) * weights[labels]).sum() / (batch_size * set_size)


@triton.jit
def _hash_classes(key, classes):
    hashes = key.to(tl.uint32) + classes.to(tl.uint32) * CLASS_MULTIPLIER
    hashes = ((hashes >> 16) ^ hashes) * MIX_MULTIPLIER
    hashes = ((hashes >> 16) ^ hashes) * MIX_MULTIPLIER
    return (hashes >> 16) ^ hashes


@triton.jit
def _select_hashes(ranks, hashes, is_candidate):
    """Return the candidates' `hashes` at `ranks` by bitwise bisection. Ranking every class would be quadratic."""
    prefix, bit = tl.zeros(ranks.shape, tl.uint32), tl.full(ranks.shape, 2**31, tl.uint32)
    for _ in range(32):
        is_below = is_candidate[None, :] & (hashes[None, :] < (prefix + bit)[:, None])
        prefix = tl.where(tl.sum(is_below.to(tl.int32), 1) <= ranks, prefix + bit, prefix)
        bit >>= 1
    return prefix


@triton.jit
def _negative_loss_kernel(
    logits_ptr,
    labels_ptr,
    keys_ptr,
    weights_ptr,
    losses_ptr,
    grad_ptr,
    CLASS_COUNT: tl.constexpr,
    SET_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    sample, member, batch_size = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    row = member * batch_size + sample
    classes = tl.arange(0, BLOCK_SIZE)
    mask = classes < CLASS_COUNT
    label, key = tl.load(labels_ptr + sample), tl.load(keys_ptr + sample)

    hashes, is_candidate, endpoints = _hash_classes(key, classes), mask & (classes != label), tl.arange(0, 2)
    bounds = _select_hashes((member * STRIDE + endpoints * (SET_SIZE - 1)) % (CLASS_COUNT - 1), hashes, is_candidate)
    first, last = tl.sum(tl.where(endpoints == 0, bounds, 0)), tl.sum(tl.where(endpoints == 1, bounds, 0))
    is_residual = is_candidate & (hashes - first <= last - first)  # unsigned, so it wraps around as the ranks do

    z = tl.load(logits_ptr + row * CLASS_COUNT + classes, mask, other=0.0).to(tl.float32)
    p = masked_softmax(z, mask)
    # 1 - p suffers cancellation only for the top class, so there the other probabilities are summed instead.
    is_top = classes == tl.argmax(p, 0)
    complement = tl.where(is_top, tl.sum(tl.where(is_top, 0.0, p)), 1 - p)
    clamped = tl.where(complement < MIN_COMPLEMENT, MIN_COMPLEMENT, complement)
    scale = tl.load(weights_ptr + label).to(tl.float32) / (batch_size * SET_SIZE)
    tl.store(losses_ptr + row, -scale * tl.sum(tl.where(is_residual, tl.log(clamped), 0.0)))

    # With odds_c = p_c / (1 - p_c) on the residual labels, dloss/dz_j = odds_j - p_j * sum_c odds_c.
    odds = tl.where(is_residual & (complement >= MIN_COMPLEMENT), p / clamped, 0.0)
    top_odds, other_odds = tl.sum(tl.where(is_top, odds, 0.0)), tl.sum(tl.where(is_top, 0.0, odds))
    grad = tl.where(is_top, odds * complement - p * other_odds, odds - p * (top_odds + other_odds))
    grad = tl.where(tl.abs(z) > MAX_LOGIT, 0.0, scale * grad)
    tl.store(grad_ptr + row * CLASS_COUNT + classes, grad, mask)


class _NegativeLossFunction(torch.autograd.Function):
    """Compute the gradient in the forward launch, since the rows are short and launch overhead dominates."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, keys: Tensor, weights: Tensor, set_size: int, stride: int
    ) -> Tensor:
        member_count, batch_size, class_count = logits.shape
        losses = logits.new_empty((member_count, batch_size), dtype=torch.float32)
        grad = logits.new_empty(logits.shape, dtype=torch.float32)
        inputs = (tensor.contiguous() for tensor in (logits, labels, keys, weights))
        block_size = triton.next_power_of_2(class_count)
        warp_count = triton.cdiv(block_size, 256)  # a single warp reduces without synchronisation
        _negative_loss_kernel[batch_size, member_count](
            *inputs, losses, grad, class_count, set_size, stride, block_size, num_warps=warp_count
        )
        ctx.save_for_backward(grad)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad_output, None, None, None, None, None


def negative_loss_triton(
    logits: Tensor, labels: Tensor, keys: Tensor, weights: Tensor, set_size: int, stride: int
) -> Tensor:
    return cast(Tensor, _NegativeLossFunction.apply(logits, labels, keys, weights, set_size, stride))


negative_loss = dispatch(negative_loss_reference, negative_loss_triton, has_short_rows)
