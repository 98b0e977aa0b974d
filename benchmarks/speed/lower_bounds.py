"""Lower bounds on a job's time on this machine, which are reported as the `floor` variant."""

from functools import cache

import torch
from torch.profiler import profile
from torch.utils.benchmark import Timer

MATMUL_OPS = {f"aten::{name}" for name in ("convolution", "convolution_backward", "mm", "addmm", "bmm")}


@cache
def measure_bandwidth(device):
    """Return the bytes read and written per second by a copy that exceeds every cache."""
    tensors = dict(zip(("source", "target"), torch.zeros(2, 2**27, device=device), strict=True))
    timer = Timer("target.copy_(source)", globals=tensors, num_threads=torch.get_num_threads())
    return 2 * tensors["source"].nbytes / timer.blocked_autorange().median


def measure_matmul_seconds(function, device):
    """Return the time of `MATMUL_OPS` in one call. They overlap across CUDA streams, so a step can take less."""
    function()
    with profile() as trace:
        function()
    events = [event for event in trace.key_averages() if event.key in MATMUL_OPS]
    return sum(event.device_time_total if device.type == "cuda" else event.cpu_time_total for event in events) / 1e6
