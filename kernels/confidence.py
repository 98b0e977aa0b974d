"""NEL's moving-average confidence buffer (eqs. 4.5 to 4.7). No operation synchronises with the host.

The buffer is fp32 [slots, samples, classes] and zero-initialised. Each epoch writes one slot.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sfda.kernels.dispatch import dispatch
from sfda.kernels.softmax import compute_softmax, has_short_rows, masked_softmax
from sfda.kernels.triton_compat import tl, triton

RELABEL_BLOCK_ROWS = tl.constexpr(1024)


class RefinedLabels(NamedTuple):
    probabilities: Tensor  # [samples, classes]: softmax of the buffer's mean (eq. 4.5)
    gamma: Tensor  # the fraction of samples whose label had a probability above alpha (eq. 4.6)
    labels: Tensor  # the most probable class where the label's probability was below gamma (eq. 4.7)


def record_logits_reference(buffer: Tensor, slot: Tensor, index: Tensor, logits: Tensor) -> None:
    """Write the members' mean of `logits` [members, batch, classes] to `buffer[slot, index]`. Indices are unique."""
    buffer[slot.view(1), index] = logits.detach().to(buffer.dtype).mean(0)


def refine_labels_reference(buffer: Tensor, labels: Tensor, alpha: float) -> RefinedLabels:
    probabilities, chunk_size = torch.empty_like(buffer[0]), max(1, 2**22 // buffer.shape[2])
    for chunk, history in zip(probabilities.split(chunk_size), buffer.split(chunk_size, 1), strict=True):
        chunk.copy_(compute_softmax(history.mean(0)))  # in chunks, since each step of the softmax allocates a copy
    confidence = probabilities.gather(1, labels[:, None])[:, 0]
    gamma = (confidence > alpha).float().mean()
    return RefinedLabels(probabilities, gamma, torch.where(confidence < gamma, probabilities.argmax(1), labels))


@triton.jit
def _record_logits_kernel(
    buffer_ptr,
    slot_ptr,
    index_ptr,
    logits_ptr,
    sample_count,
    MEMBER_COUNT: tl.constexpr,
    CLASS_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    sample, batch_size = tl.program_id(0), tl.num_programs(0)
    classes = tl.arange(0, BLOCK_SIZE)
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    for member in range(MEMBER_COUNT):
        row_ptr = logits_ptr + (member * batch_size + sample) * CLASS_COUNT
        total += tl.load(row_ptr + classes, classes < CLASS_COUNT, other=0.0).to(tl.float32)
    buffer_row = tl.load(slot_ptr) * sample_count + tl.load(index_ptr + sample)
    tl.store(buffer_ptr + buffer_row * CLASS_COUNT + classes, total / MEMBER_COUNT, classes < CLASS_COUNT)


@triton.jit
def _score_labels_kernel(
    buffer_ptr,
    labels_ptr,
    probabilities_ptr,
    argmax_ptr,
    confident_count_ptr,
    sample_count,
    alpha,
    SLOT_COUNT: tl.constexpr,
    CLASS_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    classes = tl.arange(0, BLOCK_SIZE)[None, :]
    row_mask = rows < sample_count
    mask = row_mask[:, None] & (classes < CLASS_COUNT)
    total = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
    buffer_rows = rows
    for _ in range(SLOT_COUNT):
        total += tl.load(buffer_ptr + buffer_rows[:, None] * CLASS_COUNT + classes, mask, other=0.0)
        buffer_rows += sample_count
    p = masked_softmax(total / SLOT_COUNT, classes < CLASS_COUNT)
    confidence = tl.sum(tl.where(classes == tl.load(labels_ptr + rows, row_mask, other=0)[:, None], p, 0.0), 1)
    tl.store(probabilities_ptr + rows[:, None] * CLASS_COUNT + classes, p, mask)
    tl.store(argmax_ptr + rows, tl.argmax(p, 1), row_mask)
    tl.atomic_add(confident_count_ptr, tl.sum((row_mask & (confidence > alpha)).to(tl.int32)))


@triton.jit
def _relabel_kernel(probabilities_ptr, labels_ptr, argmax_ptr, gamma_ptr, sample_count, CLASS_COUNT: tl.constexpr):
    """Overwrite `argmax_ptr` with the new labels. This is a separate launch because gamma depends on every row."""
    rows = tl.program_id(0).to(tl.int64) * RELABEL_BLOCK_ROWS + tl.arange(0, RELABEL_BLOCK_ROWS)
    mask = rows < sample_count
    label = tl.load(labels_ptr + rows, mask, other=0)
    confidence = tl.load(probabilities_ptr + rows * CLASS_COUNT + label, mask, other=0.0)
    tl.store(argmax_ptr + rows, label, mask & (confidence >= tl.load(gamma_ptr)))


def record_logits_triton(buffer: Tensor, slot: Tensor, index: Tensor, logits: Tensor) -> None:
    member_count, batch_size, class_count = logits.shape
    constants = (member_count, class_count, triton.next_power_of_2(class_count))
    index, logits = index.contiguous(), logits.contiguous()
    _record_logits_kernel[batch_size,](buffer, slot, index, logits, buffer.shape[1], *constants)


def refine_labels_triton(buffer: Tensor, labels: Tensor, alpha: float) -> RefinedLabels:
    slot_count, sample_count, class_count = buffer.shape
    labels = labels.contiguous()
    probabilities, new_labels = torch.empty_like(buffer[0]), torch.empty_like(labels)
    confident_count = buffer.new_zeros((), dtype=torch.int32)
    block_size = triton.next_power_of_2(class_count)
    block_rows = max(1, 2048 // block_size)
    constants = (slot_count, class_count, block_rows, block_size)
    _score_labels_kernel[triton.cdiv(sample_count, block_rows),](
        buffer, labels, probabilities, new_labels, confident_count, sample_count, alpha, *constants
    )
    gamma = confident_count / sample_count
    grid = (triton.cdiv(sample_count, RELABEL_BLOCK_ROWS.value),)
    _relabel_kernel[grid](probabilities, labels, new_labels, gamma, sample_count, class_count)
    return RefinedLabels(probabilities, gamma, new_labels)


record_logits = dispatch(record_logits_reference, record_logits_triton, has_short_rows)
refine_labels = dispatch(refine_labels_reference, refine_labels_triton, has_short_rows)
