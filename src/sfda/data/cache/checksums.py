"""Integrity checks for large files that usually read only a sample of blocks."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from sfda.runtime.files import write_json

_BLOCK_BYTES = 2**16
_SAMPLED_BLOCK_COUNT = 128


def write_checksums(file: Path) -> None:
    write_json(_get_checksum_path(file), [_compute_sampled_checksum(file), _compute_full_checksum(file)])


def is_intact(file: Path) -> bool:
    """Return True if `file` matches its stored checksums. A copied or touched file is read in full once."""
    try:
        sampled_checksum, full_checksum = json.loads(_get_checksum_path(file).read_bytes())
        if sampled_checksum == _compute_sampled_checksum(file):
            return True
    except (FileNotFoundError, TypeError, ValueError):
        return False
    if full_checksum != _compute_full_checksum(file):
        return False
    write_json(_get_checksum_path(file), [_compute_sampled_checksum(file), full_checksum])
    return True


def _get_checksum_path(file: Path) -> Path:
    return file.with_name(f"{file.name}.seal")


def _compute_sampled_checksum(file: Path) -> list[int]:
    """Return size and timestamps, which detect any write, and a CRC of sampled blocks, which detects disk loss."""
    status = file.stat()
    stride = max(_BLOCK_BYTES, status.st_size // _SAMPLED_BLOCK_COUNT)
    crc = _compute_crc(file, range(0, status.st_size, stride))
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, crc]


def _compute_full_checksum(file: Path) -> list[int]:
    size = file.stat().st_size
    return [size, _compute_crc(file, range(0, size, _BLOCK_BYTES))]


def _compute_crc(file: Path, offsets: Iterable[int]) -> int:
    crc = 0
    with file.open("rb") as stream:
        for offset in offsets:
            stream.seek(offset)
            crc = zlib.crc32(stream.read(_BLOCK_BYTES), crc)
    return crc
