"""A store that streams from a .beton file through FFCV, for domains that do not fit the GPU.

FFCV writes in worker processes and reads in a thread, and hangs if either raises. So we drive its writer
and its compiled pipeline from the calling thread. Decoding still runs on every core, and overlaps the
GPU's work because steps are queued without waiting. This uses FFCV 1.0.2 internals, hence the pin.
"""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sfda.data.cache.checksums import is_intact, write_checksums
from sfda.data.cache.decoded_images import CachedPart, DecodedImages, group_by_part
from sfda.data.cache.eviction import evict_entries
from sfda.runtime.errors import InputError
from sfda.runtime.files import compute_digest, remove_partial_files, write_atomically
from sfda.runtime.machine import get_cpu_count

_thread_count = torch.get_num_threads()
try:
    import numba
    from ffcv.fields import RGBImageField
    from ffcv.fields.decoders import SimpleRGBImageDecoder
    from ffcv.loader import Loader
    from ffcv.loader.epoch_iterator import EpochIterator
    from ffcv.memory_allocator import MemoryAllocator
    from ffcv.writer import DatasetWriter, handle_sample
except ImportError as error:
    raise InputError(f"Streaming needs FFCV ({error}). Run `make install` to build it or list what it needs.") from None
finally:
    torch.set_num_threads(_thread_count)  # importing FFCV changes it

log = logging.getLogger(__name__)


def pack_beton(part: CachedPart) -> Path:
    """Return a .beton file of raw images in the cache entry `part`. Concurrent jobs write it only once."""
    file = part.file.with_name(f"{compute_digest(list(part.error_messages))}.beton")  # a recovered row needs a new file
    with part.entry_lock.get_write_lock():
        if not is_intact(file):
            remove_partial_files(file.parent)
            evict_entries(part.file.stat().st_size)
            log.info("Packing %d images for FFCV", len(part.digests))
            with write_atomically(file) as temporary:
                _write_beton(part, temporary)
            write_checksums(file)
    return file


def _write_beton(part: CachedPart, file: Path) -> None:
    image_bytes = math.prod(part.shape)
    page_size = max(2**21, 1 << (16 * image_bytes).bit_length())  # an image never spans pages, so this bounds the waste
    writer = DatasetWriter(str(file), {"image": RGBImageField(write_mode="raw")}, page_size, num_workers=1)
    writer.num_samples = len(part.digests)
    writer.prepare()
    writer.metadata_sm.unlink()  # the mapping stays valid, and a crash cannot leak the shared memory
    metadata = np.zeros(writer.num_samples, writer.metadata_type)
    allocator = MemoryAllocator(str(file), writer.data_region_start, page_size)
    with allocator, part.file.open("rb") as pixels:
        for row in range(writer.num_samples):
            image = np.frombuffer(pixels.read(image_bytes), np.uint8).reshape(part.shape)
            handle_sample((image,), row, writer.metadata_type.names, metadata, allocator, writer.fields)
    writer.metadata_sm.buf[: metadata.nbytes] = metadata.tobytes()
    writer.finalize(allocator.allocations)
    writer.metadata_sm.close()


class _SynchronousIterator(EpochIterator):  # type: ignore[misc]
    def start(self) -> None:
        pass


class StreamingStore:
    def __init__(self, cached: DecodedImages, device: torch.device) -> None:
        thread_count = torch.get_num_threads()
        worker_count = min(thread_count, numba.config.NUMBA_NUM_THREADS, get_cpu_count())
        self.loaders = [
            Loader(str(file), 1, worker_count, os_cache=True, pipelines={"image": [SimpleRGBImageDecoder()]})
            for file in map(pack_beton, cached.parts)
        ]
        torch.set_num_threads(thread_count)
        self.cached, self.device = cached, device  # `cached` protects the files from eviction
        self.buffers: dict[int, Tensor] = {}  # staging buffers by batch size

    def fetch_rows(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        host_rows, batch_size = rows.cpu().numpy(), rows.shape[1]
        if host_rows.min() < 0 or host_rows.max() >= len(self.cached.digests):
            raise IndexError(f"rows must be in [0, {len(self.cached.digests)})")  # FFCV would return garbage
        if batch_size not in self.buffers:
            shape = (batch_size, *self.cached.shape)
            self.buffers[batch_size] = torch.empty(shape, dtype=torch.uint8, device=self.device)
        for loader in self.loaders:
            loader.batch_size, loader.batches_ahead = batch_size, 0
        staging, epochs = self.buffers[batch_size], [_SynchronousIterator(loader, []) for loader in self.loaders]
        # A batch is staged part by part, and `indices` restores its order.
        step_groups = [list(group_by_part(batch_rows, self.cached.part_sizes)) for batch_rows in host_rows]
        order = np.stack([np.concatenate([positions for _, positions, _ in groups]) for groups in step_groups])
        indices = torch.from_numpy(order.argsort(1)).to(self.device)
        for step, groups in enumerate(step_groups):
            chunks = staging.split([len(positions) for _, positions, _ in groups])
            for (part_index, _, part_rows), chunk in zip(groups, chunks, strict=True):
                pixels = torch.from_numpy(epochs[part_index].run_pipeline(step, part_rows, 0, None)[0])
                if staging.is_cuda:  # FFCV reuses its buffer at once; torch keeps a pinned one until the copy is done
                    pixels = torch.empty_like(pixels, pin_memory=True).copy_(pixels)
                chunk.copy_(pixels, non_blocking=True)
            yield staging, indices[step]
