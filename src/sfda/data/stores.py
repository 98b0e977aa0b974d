"""Pixel stores, which hold decoded images during a run."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sfda.data.cache.decoded_images import DecodedImages, group_by_part
from sfda.data.images import Images
from sfda.data.preprocessing import Preprocessing
from sfda.runtime.devices import DeviceContext


def open_images(
    cached: DecodedImages, indices: list[int], preprocessing: Preprocessing, device_context: DeviceContext
) -> Images:
    """Open the images of `cached` at `indices` in the store that `device_context.loader` selects."""
    rows, device = torch.tensor(indices, dtype=torch.long), device_context.device
    loader, byte_count = device_context.loader, len(rows) * math.prod(cached.shape)
    if loader == "ffcv" or (loader == "auto" and not _has_memory_for(byte_count, device)):
        from sfda.data.streaming import StreamingStore  # importing FFCV takes seconds

        return Images(StreamingStore(cached, device), rows.to(device), preprocessing, device_context)
    if device.type == "cpu":
        return Images(MappedStore(cached), rows, preprocessing, device_context)
    return Images.from_pixels(MappedStore(cached).gather_rows(rows, device), preprocessing, device_context)


class MappedStore:
    """Memory-mapped cache files. The CPU captures no graphs, so its pixel buffer needs no fixed address."""

    def __init__(self, cached: DecodedImages) -> None:
        self.parts = [torch.from_numpy(part.map_pixels()) for part in cached.parts]
        self.part_sizes = cached.part_sizes
        # A temporary entry is released at once, since a mapping stays valid on the machine that deletes its file.
        self.entry_locks = [part.entry_lock for part in cached.parts if not part.entry_lock.is_temporary]

    def fetch_rows(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        if len(self.parts) == 1:
            return ((self.parts[0], batch_rows) for batch_rows in rows)
        return ((self.gather_rows(batch_rows, batch_rows.device), torch.arange(len(batch_rows))) for batch_rows in rows)

    def gather_rows(self, indices: Tensor, device: torch.device) -> Tensor:
        pixels = torch.empty((len(indices), *self.parts[0].shape[1:]), dtype=torch.uint8, device=device)
        for part_index, positions, rows in group_by_part(indices.numpy(), self.part_sizes):
            for chunk in torch.arange(len(positions)).split(1024):  # bounds host memory
                chunk_pixels = self.parts[part_index].index_select(0, torch.from_numpy(rows)[chunk])
                pixels[torch.from_numpy(positions)[chunk]] = chunk_pixels.to(device)
        return pixels


def _has_memory_for(byte_count: int, device: torch.device) -> bool:
    """Return True on a CPU, which maps a file of any size. A GPU reserves most of its free memory for training."""
    if device.type == "cpu":
        return True
    torch.cuda.empty_cache()  # memory reserved by an earlier job of this process counts as free
    return byte_count < 0.4 * torch.cuda.mem_get_info(device)[0]
