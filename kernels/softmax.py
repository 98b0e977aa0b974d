"""The softmax that all kernels on logits share: along the last axis, in at least fp32."""

import torch
from torch import Tensor

from sfda.kernels.triton_compat import tl, triton

# Logits are clamped to this magnitude, so that an overflow to infinity leaves loss and gradient finite.
MAX_LOGIT = tl.constexpr(65504.0)


def has_short_rows(logits: Tensor) -> bool:
    """Return True if a row of `logits` fits in registers, as the kernels require. Longer rows use the reference."""
    return logits.shape[-1] <= 2048


def compute_log_softmax(logits: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.clamp(-MAX_LOGIT.value, MAX_LOGIT.value).log_softmax(-1)


def compute_softmax(logits: Tensor) -> Tensor:
    return compute_log_softmax(logits).exp()


@triton.jit
def masked_log_softmax(logits, class_mask):
    """Return log-probabilities, with minus infinity where `class_mask` is False."""
    logits = logits.to(tl.float32)
    logits = tl.where(logits > MAX_LOGIT, MAX_LOGIT, logits)
    logits = tl.where(logits < -MAX_LOGIT, -MAX_LOGIT, logits)
    logits = tl.where(class_mask, logits, float("-inf"))
    logits -= tl.max(logits, axis=-1, keep_dims=True)
    return logits - tl.log(tl.sum(tl.exp(logits), axis=-1, keep_dims=True))


@triton.jit
def masked_softmax(logits, class_mask):
    return tl.exp(masked_log_softmax(logits, class_mask))
