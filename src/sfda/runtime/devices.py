"""Selection of a job's device and precision."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from sfda.kernels.compilation import ensure_local_triton_cache
from sfda.kernels.dispatch import is_plain
from sfda.kernels.triton_compat import HAS_TRITON
from sfda.runtime.errors import InputError
from sfda.runtime.gpus import find_gpu_errors
from sfda.runtime.resource_errors import translate_resource_errors
from sfda.runtime.torch_flags import set_cudnn_autotuning, set_ieee_fp32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceContext:
    device: torch.device
    dtype: torch.dtype = torch.float32  # of network inputs; bfloat16 enables mixed precision
    loader: str = "auto"  # images are `resident` on the device, or stream through `ffcv`

    @classmethod
    def from_options(cls, device: str = "auto", loader: str = "auto") -> "DeviceContext":
        if loader not in ("auto", "resident", "ffcv"):
            raise InputError(f"Unknown loader {loader!r}. Choose from: auto, resident, ffcv.")
        gpu_errors = {} if device == "cpu" else find_gpu_errors()
        if gpu_errors and device in ("auto", "cuda"):
            name = min(gpu_errors, key=lambda gpu: bool(gpu_errors[gpu]))  # the first usable GPU, if there is one
            if gpu_errors[name] and device == "auto":
                log.warning("Running on the CPU, since the GPU cannot be used. %s", gpu_errors[name])
            else:
                device = name
        if device in ("auto", "cpu"):
            has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
            return cls(torch.device("cpu"), _select_dtype(has_bfloat16), loader)
        if device not in gpu_errors:
            raise InputError(f"Device {device!r} is not available. Choose from: {', '.join(['cpu', *gpu_errors])}.")
        if gpu_errors[device]:
            raise InputError(f"The GPU {device} cannot be used. {gpu_errors[device]}")
        return cls(torch.device(device), _select_dtype(torch.cuda.get_device_capability(device) >= (8, 0)), loader)

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"cpu ({torch.get_num_threads()} threads)"

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Configure torch for a job on this device. Restore the caller's RNG state and torch's flags on exit."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with ExitStack() as stack:
            stack.enter_context(translate_resource_errors())
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(set_cudnn_autotuning(False))
            if is_plain():
                stack.enter_context(set_ieee_fp32())
            if gpus:
                stack.enter_context(torch.cuda.device(self.device))  # Triton launches on the current device
                torch.cuda.reset_peak_memory_stats()
            if gpus and HAS_TRITON and sys.platform == "linux":
                stack.enter_context(ensure_local_triton_cache())
            yield


def _select_dtype(has_bfloat16: bool) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16 and not is_plain() else torch.float32
