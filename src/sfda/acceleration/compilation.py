"""`torch.compile` for networks without another fast path, in stages long enough to amortise the compile time.

The decision depends on FLOP counts and never on measured time, so that a seed always gives the same weights.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sfda.acceleration.onednn_workarounds import OneDnnWorkarounds
from sfda.runtime.module_copy import copy_module

log = logging.getLogger(__name__)

# Summed over a stage's forward passes. Compiling takes about a minute and saves 10% on a CPU. These thresholds are
# about ten minutes of training on one core, and three minutes on a data-centre GPU.
MIN_STAGE_FLOPS = {"cpu": 4e13, "cuda": 1e16}
MAX_FLOPS_PER_INPUT_ELEMENT = 1e6  # as in a large ViT; this bound lets short stages skip the FLOP count

_step_count: ContextVar[int] = ContextVar("step_count", default=0)


@contextmanager
def set_stage_length(step_count: int) -> Iterator[None]:
    token = _step_count.set(step_count)
    try:
        yield
    finally:
        _step_count.reset(token)


def should_compile(network: nn.Module, inputs: Tensor, flops_cache: dict[Any, Any]) -> bool:
    core_count = torch.get_num_threads() if inputs.is_cpu else 1
    min_image_flops = core_count * MIN_STAGE_FLOPS[inputs.device.type] / max(1, _step_count.get() * len(inputs))
    if min_image_flops > MAX_FLOPS_PER_INPUT_ELEMENT * inputs[0].numel():
        return False
    if inputs.shape[1:] not in flops_cache:
        flops_cache[inputs.shape[1:]] = _count_flops(network, inputs[:1])
    return bool(flops_cache[inputs.shape[1:]] >= min_image_flops) and can_compile(inputs.device)


def _count_flops(network: nn.Module, inputs: Tensor) -> int:
    from torch.utils.flop_counter import FlopCounterMode  # slow to import, and only long stages need it

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        copy_module(network, share_weights=True).eval()(inputs)
    return int(counter.get_total_flops())


@cache
def can_compile(device: torch.device) -> bool:
    """Return True if a test function compiles for `device`, which requires the system's C++ compiler or Triton."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.empty(8, device=device))
    except Exception as error:  # from the compiler, the linker or the loader
        log.info("Running uncompiled, which is a little slower: %s", str(error).partition("\n")[0][:200])
        return False
    log.info("Compiling the network, since the job is long.")
    return True


def run_eager(network: nn.Module, inputs: Tensor) -> Any:
    if not inputs.is_cpu:
        return network(inputs)
    with OneDnnWorkarounds():
        return network(inputs)


def _run_with_capture(network: nn.Module, inputs: Tensor) -> Any:
    """Provide a separate code object, since code compiled before `capture_inputs` added its hook would skip it."""
    return run_eager(network, inputs)


def run_compiled(network: nn.Module, inputs: Tensor, is_capturing: bool) -> Any:
    with torch._dynamo.config.patch(suppress_errors=True, recompile_limit=64):  # falls back to eager mode on errors
        return _compile_forward(_run_with_capture if is_capturing else run_eager)(network, inputs)


@cache
def _compile_forward(forward: Callable[[nn.Module, Tensor], Any]) -> Any:
    return torch.compile(forward, dynamic=False)
