"""The cache of decoded images: a uint8 file that is written once and memory-mapped by later runs."""

import itertools
import json
import logging
import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sfda.data.cache.checksums import is_intact, write_checksums
from sfda.data.cache.eviction import TEMPORARY_PREFIX, CacheEntryLock, delete_unused, evict_entries
from sfda.data.cache.eviction import get_cache_directory as get_cache_directory
from sfda.data.decode import decoding
from sfda.data.decode.workers import decode_images, hash_pixels
from sfda.data.preprocessing import Preprocessing
from sfda.data.sources.manifest import ImageManifest, ImageSource
from sfda.runtime.files import compute_digest, remove_partial_files, write_atomically, write_json

log = logging.getLogger(__name__)
IndexArray = NDArray[np.int64]


@dataclass
class CachedPart:
    """The cache entry of one directory, list file or data set."""

    entry_lock: CacheEntryLock
    shape: tuple[int, int, int]  # of one image
    digests: list[str]  # of each image's pixels
    error_messages: dict[int, str]  # error message by row for unreadable images, whose pixels are zero

    @property
    def file(self) -> Path:
        return self.entry_lock.directory / "pixels.uint8"

    def map_pixels(self) -> NDArray[np.uint8]:
        return np.memmap(self.file, np.uint8, "c").reshape(-1, *self.shape)


@dataclass(frozen=True)
class DecodedImages:
    """The concatenated cache entries of a manifest."""

    parts: list[CachedPart]
    digests: list[str]
    error_messages: dict[int, str]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.parts[0].shape

    @property
    def part_sizes(self) -> list[int]:
        return [len(part.digests) for part in self.parts]


def group_by_part(indices: IndexArray, part_sizes: list[int]) -> Iterator[tuple[int, IndexArray, IndexArray]]:
    """Yield, for each part that has any of `indices`: its index, their positions in `indices` and their rows in it."""
    for part_index, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(part_sizes)])):
        positions = np.flatnonzero((start <= indices) & (indices < end))
        if len(positions):
            yield part_index, positions, indices[positions] - start


def load_decoded_images(manifest: ImageManifest, preprocessing: Preprocessing) -> DecodedImages:
    """Load `manifest` from the cache. Decode it if an image was added, removed or changed, or the entry is corrupt."""
    # Lock every part first, so that eviction for one part never deletes another.
    entry_locks = [(part, _lock_entry(part, preprocessing)) for part in manifest.parts or [manifest]]
    parts = [_open_part(entry_lock, part.image_sources, preprocessing) for part, entry_lock in entry_locks]
    digests: list[str] = []
    errors: dict[int, str] = {}
    for part in parts:
        errors |= {len(digests) + row: error_message for row, error_message in part.error_messages.items()}
        digests += part.digests
    return DecodedImages(parts, digests, errors)


def is_cached(manifest: ImageManifest, preprocessing: Preprocessing) -> bool:
    """Return True if any version of `manifest` is cached. Checking the version would stat every file."""
    pattern = f"images/{_compute_source_digest(manifest, preprocessing)}-*/contents.json"
    return any(get_cache_directory().glob(pattern))


def _compute_source_digest(manifest: ImageManifest, preprocessing: Preprocessing) -> str:
    post_decode_fields = {"mean", "std"} if preprocessing.fit == "crop" else {"mean", "std", "size"}
    return compute_digest(manifest.origin, preprocessing.model_dump(exclude=post_decode_fields))


def _lock_entry(manifest: ImageManifest, preprocessing: Preprocessing) -> CacheEntryLock:
    """Lock the entry of `manifest`, whose name is the digest of its source and then that of its version."""
    if not manifest.is_cached:
        return CacheEntryLock(TEMPORARY_PREFIX + uuid.uuid4().hex, manifest.origin)
    version = compute_digest(decoding.VERSION, list(map(get_file_signature, manifest.image_sources)))
    return CacheEntryLock(f"{_compute_source_digest(manifest, preprocessing)}-{version}", manifest.origin)


def _open_part(entry_lock: CacheEntryLock, sources: list[ImageSource], preprocessing: Preprocessing) -> CachedPart:
    part = CachedPart(entry_lock, (*preprocessing.stored_shape, 3), [], {})
    index_file = entry_lock.directory / "contents.json"
    with entry_lock.get_write_lock():
        is_valid = is_intact(index_file) and is_intact(part.file)
        if is_valid:
            part.digests, errors = json.loads(index_file.read_text())
            part.error_messages = dict(errors)
        else:
            index_file.unlink(missing_ok=True)
            _decode_part(part, sources, preprocessing)
        has_recovered = _retry_unreadable(part, sources, preprocessing)
        if has_recovered or not is_valid:
            write_json(index_file, [part.digests, list(part.error_messages.items())])
            write_checksums(index_file)
            write_checksums(part.file)
    return part


def _decode_part(part: CachedPart, image_sources: list[ImageSource], preprocessing: Preprocessing) -> None:
    source_digest = part.entry_lock.directory.name.partition("-")[0]
    delete_unused(lambda entry: entry.path.name.startswith(source_digest))  # its other versions
    remove_partial_files(part.entry_lock.directory)
    evict_entries(len(image_sources) * math.prod(part.shape))
    log.info("Decoding %d images", len(image_sources))
    with write_atomically(part.file) as temporary, temporary.open("wb") as file:
        for row, result in enumerate(decode_images(image_sources, preprocessing)):
            file.write(result.pixels)
            part.digests.append(result.digest)
            if result.error_message:
                part.error_messages[row] = result.error_message


def _retry_unreadable(part: CachedPart, image_sources: list[ImageSource], preprocessing: Preprocessing) -> bool:
    """Return True if a retry decodes any image, as after a transient NFS error. No job reads the rewritten rows."""
    rows = list(part.error_messages)
    if not rows:
        return False
    with part.file.open("r+b") as file:
        results = decode_images([image_sources[row] for row in rows], preprocessing)
        for row, result in zip(rows, results, strict=True):
            if result.error_message:
                part.error_messages[row] = result.error_message
            else:
                file.seek(row * len(result.pixels))
                file.write(result.pixels)
                part.digests[row] = result.digest
                del part.error_messages[row]
    return len(part.error_messages) < len(rows)


def get_file_signature(image_source: ImageSource) -> str:
    if not isinstance(image_source, Path):
        return f"{image_source.shape} {hash_pixels(image_source.tobytes())}"
    try:
        status = image_source.stat()
    except OSError:
        return f"{image_source.name} missing"
    # ctime also detects a rewrite that preserved size and mtime.
    return f"{image_source.name} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
