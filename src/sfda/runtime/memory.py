"""Memory check for [images, classes] tensors, which dominate memory use on large inputs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from sfda.runtime.errors import InputError

_CGROUP_LIMIT_FILES = {"": "/sys/fs/cgroup{}/memory.max", "memory": "/sys/fs/cgroup/memory{}/memory.limit_in_bytes"}


def check_table_memory(
    table_count: int, image_count: int, class_count: int, device: torch.device, hint: str = ""
) -> None:
    """Raise InputError unless `table_count` fp32 tensors of [image_count, class_count] fit in `device`'s memory.

    Linux would overcommit the allocation, and kill the job when it writes to the tensors.
    """
    byte_count, limit = 4 * table_count * image_count * class_count, _get_memory_limit(device)
    if byte_count > limit:
        raise InputError(
            f"{image_count:,} images by {class_count:,} classes need {byte_count / 1e9:,.1f} GB at any batch size, and "
            f"{'the GPU' if device.type == 'cuda' else 'this job'} has {limit / 1e9:,.1f} GB. "
            f"{hint or 'Use fewer images, or more memory.'}"
        )


def _get_memory_limit(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([int(psutil.virtual_memory().total), *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits that Slurm or a container set on this process's cgroup and its ancestors."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            for cgroup in [Path(group), *Path(group).parents] if controller in _CGROUP_LIMIT_FILES else []:
                with suppress(OSError, ValueError):  # without a limit, the file is missing or contains `max`
                    yield int(Path(_CGROUP_LIMIT_FILES[controller].format(cgroup)).read_text())
