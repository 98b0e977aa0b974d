"""Context managers that set and restore the global torch flags that sfda changes.

`torch.backends.cudnn.flags` would reset all other flags, and raises once `fp32_precision` has been set.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def set_cudnn_autotuning(enabled: bool) -> Iterator[None]:
    """Set `cudnn.benchmark` to `enabled`, except in deterministic mode: the fastest algorithm varies between runs."""
    cudnn, previous = torch.backends.cudnn, torch.backends.cudnn.benchmark
    cudnn.benchmark = enabled and not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = previous


@contextmanager
def set_ieee_fp32() -> Iterator[None]:
    """Disable TF32, which cuDNN uses by default, and bf16 inside fp32 operations."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for operation in (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul):
            if operation.fp32_precision not in ("ieee", "none"):
                stack.callback(_restore_precision, operation, operation.fp32_precision)
                operation.fp32_precision = "ieee"
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    operation.fp32_precision = "none"  # a precision inherited from the backend must stay inherited
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
