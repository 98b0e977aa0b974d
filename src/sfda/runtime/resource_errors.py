"""Translation of out-of-memory and disk-full errors into InputError."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sfda.runtime.errors import InputError

_REDUCE_MEMORY_HINT = (
    "Most memory is used by activations or, with thousands of classes, by [images, classes] tensors. "
    "A smaller batch (--set batch_size=N) or fewer images need less, but restart the run."
)
_GPU_OOM_MESSAGE = (
    "The GPU ran out of memory. Stop other processes that use it, or stream the images with --loader ffcv, "
    f"then rerun the command to resume. {_REDUCE_MEMORY_HINT}"
)
_CPU_OOM_MESSAGE = f"The machine ran out of memory. Free some, then rerun the command to resume. {_REDUCE_MEMORY_HINT}"
_DISK_FULL_MESSAGE = "The disk is full. Free space under --out or with `sfda cache --clear`, then rerun to resume."


@contextmanager
def translate_resource_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if message := _get_error_message(error):
            raise InputError(message) from error
        raise


def _get_error_message(error: BaseException | None) -> str:
    """Return the message for `error`, or "". Follow `__context__`: torch.save and graph capture wrap the cause."""
    if isinstance(error, torch.OutOfMemoryError) or "CUDA error: out of memory" in str(error):
        return _GPU_OOM_MESSAGE
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return _CPU_OOM_MESSAGE
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return _DISK_FULL_MESSAGE
    return _get_error_message(error.__context__) if error else ""
