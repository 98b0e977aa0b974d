"""Detection of the GPUs that this PyTorch build supports, without allocating GPU memory."""

import re
import warnings

import torch

_INSTALL_HINT = "install a PyTorch built for it (pytorch.org/get-started)"


def find_gpu_errors() -> dict[str, str]:
    """Map each GPU's device name to an error message, which is empty if the GPU is usable."""
    with warnings.catch_warnings(action="ignore"):  # torch warns about the same errors
        return {f"cuda:{index}": _find_gpu_error(index) for index in range(torch.cuda.device_count())}


def list_usable_gpus() -> list[str]:
    return [name for name, error_message in find_gpu_errors().items() if not error_message]


def _find_gpu_error(index: int) -> str:
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except RuntimeError as error:
        cause = re.split(r"\.\s|\n", str(error))[0]
        return f"CUDA initialisation failed: {cause}. Update the driver, or {_INSTALL_HINT}."
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # A cubin (sm) runs on later GPUs of the same major version, and PTX (compute) on all later GPUs.
    is_compatible = [
        (int(build_major), int(build_minor)) <= (major, minor) and (kind == "compute" or int(build_major) == major)
        for kind, build_major, build_minor in builds
    ]
    if builds and not any(is_compatible):
        return f"This PyTorch does not support compute capability {major}.{minor}. Use another GPU, or {_INSTALL_HINT}."
    return ""
