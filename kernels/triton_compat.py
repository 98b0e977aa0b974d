"""Triton or, where it is not installed, a stub that lets the kernel modules import. No kernel is launched then."""

from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING

__all__ = ["HAS_TRITON", "tl", "triton"]

HAS_TRITON = find_spec("triton") is not None

if HAS_TRITON or TYPE_CHECKING:
    import triton
    import triton.language as tl
else:
    triton = SimpleNamespace(jit=lambda kernel=None, **_: kernel or (lambda kernel: kernel))
    tl = SimpleNamespace(tensor=object, constexpr=lambda value: SimpleNamespace(value=value))
