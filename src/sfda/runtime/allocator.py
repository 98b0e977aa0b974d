"""glibc allocator settings for the processes that sfda owns: the command line and sweep workers."""

import ctypes
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def retain_freed_memory() -> None:
    """Keep freed blocks of up to 256 MiB in the heap for the rest of this process.

    By default glibc unmaps each large block, and the page faults of the next step cost up to 20% of a ResNet's CPU
    time. The settings cannot be read back, so library functions must not call this in a caller's process.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the maximum that older glibc versions accept
        libc.mallopt(M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
