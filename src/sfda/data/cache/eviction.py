"""The cache directory: its entries, their usage locks, and least-recently-used eviction."""

import math
import os
import shutil
import sys
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from sfda.runtime.errors import InputError

DEFAULT_MAX_GB = 300  # DomainNet, with its copy for FFCV, takes 230
TEMPORARY_PREFIX = "temporary-"  # name prefix of an entry that is deleted after its run
_ORIGIN_FILE = "origin"  # names an entry's source. Its mtime is the entry's last use
_USAGE_SUFFIX = ".usage"  # each job that uses an entry locks its own file with this suffix


def get_cache_directory() -> Path:
    """Create and return the cache directory, with mode 0700. It is a subdirectory, as $SFDA_CACHE may be shared."""
    root, user = os.environ.get("SFDA_CACHE"), os.getlogin() if sys.platform == "win32" else os.getuid()
    directory = Path(root, f"sfda-{user}").expanduser() if root else platformdirs.user_cache_path("sfda")
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if directory.stat().st_mode & 0o077:
            directory.chmod(0o700)
    except OSError as error:
        raise InputError(f"Cannot use cache directory {directory}: {error.strerror}. Set SFDA_CACHE.") from None
    return directory.absolute()


class CacheEntryLock:
    """Protects an entry's directory from deletion for the lifetime of this object.

    An open file is not enough: on NFS, deleting it from one machine breaks its readers on another.
    """

    def __init__(self, name: str, origin: str) -> None:
        self.directory = get_cache_directory() / "images" / name
        self.is_temporary = name.startswith(TEMPORARY_PREFIX)
        with _get_deletion_lock():
            self.directory.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.directory / f"{uuid.uuid4().hex}{_USAGE_SUFFIX}", thread_local=False)
            lock.acquire()
            weakref.finalize(self, _release_entry, lock, self.directory)  # may run in any thread
            with (self.directory / _ORIGIN_FILE).open("ab") as file:
                if not file.tell():
                    file.write(origin.encode(errors="replace"))
            os.utime(file.name)

    def get_write_lock(self) -> FileLock:
        return FileLock(self.directory / "lock")


def _release_entry(lock: FileLock, directory: Path) -> None:
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()
    if directory.name.startswith(TEMPORARY_PREFIX):
        shutil.rmtree(directory, ignore_errors=True)


@dataclass(frozen=True)
class CacheEntry:
    """A directory of decoded images, a file of features, or a domain's signature file."""

    path: Path
    kind: str
    origin: str
    size: int
    last_used: float
    in_use: bool

    def delete(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)


def list_entries() -> list[CacheEntry]:
    with _get_deletion_lock():
        return _scan_entries()


def get_size_limit(used_bytes: int) -> int:
    """Return the size limit in bytes for a cache of `used_bytes`. The default is at most half the usable space."""
    limit_gb = os.environ.get("SFDA_CACHE_GB")
    if not limit_gb:
        return min(DEFAULT_MAX_GB * 10**9, (shutil.disk_usage(get_cache_directory()).free + used_bytes) // 2)
    with suppress(ValueError):
        if 0 <= (size := float(limit_gb) * 1e9) < math.inf:
            return round(size)
    raise InputError(f"SFDA_CACHE_GB must be a number of gigabytes, such as 50, not {limit_gb!r}.")


def evict_entries(required_bytes: int) -> None:
    """Delete least recently used entries until `required_bytes` fit. Entries in use may exceed the limit."""
    delete_unused(lambda entry: entry.path.name.startswith(TEMPORARY_PREFIX))  # left by a process that was killed
    with _get_deletion_lock():
        all_entries, free_bytes = _scan_entries(), shutil.disk_usage(get_cache_directory()).free
        unused = [entry for entry in all_entries if not entry.in_use]
        if required_bytes > (available_bytes := free_bytes + sum(entry.size for entry in unused)):
            raise InputError(
                f"The cache in {get_cache_directory()} needs {required_bytes / 1e6:,.0f} MB more, but its disk has "
                f"only {available_bytes / 1e6:,.0f} MB available. Free some space, or set SFDA_CACHE to another disk."
            )
        used_bytes = sum(entry.size for entry in all_entries)
        excess_bytes = required_bytes - min(free_bytes, get_size_limit(used_bytes) - used_bytes)
        for entry in unused:
            if excess_bytes > 0:
                entry.delete()
                excess_bytes -= entry.size


def delete_unused(should_delete: Callable[[CacheEntry], bool] = lambda _: True) -> None:
    with _get_deletion_lock():
        for entry in _scan_entries():
            if not entry.in_use and should_delete(entry):
                entry.delete()


def _get_deletion_lock() -> FileLock:
    """Return the lock that makes locking an entry and deleting one mutually exclusive."""
    return FileLock(get_cache_directory() / "lock")


def _scan_entries() -> list[CacheEntry]:
    """Return all entries, least recently used first."""
    all_entries = []
    patterns = ("images/*", "features/*/*.safetensors", "signatures/*.json")
    for path in [path for pattern in patterns for path in get_cache_directory().glob(pattern)]:
        with suppress(FileNotFoundError):  # its writer has just renamed a file
            all_entries.append(_read_image_entry(path) if path.is_dir() else _read_file_entry(path))
    for path in get_cache_directory().glob("features/*/.*.partial"):
        with suppress(FileNotFoundError):
            if (entry := _read_file_entry(path)).last_used < time.time() - 3600:  # its writer was killed
                all_entries.append(entry)
    return sorted(all_entries, key=lambda entry: entry.last_used)


def _read_file_entry(file: Path) -> CacheEntry:
    status, kind = file.stat(), file.relative_to(get_cache_directory()).parts[0]
    return CacheEntry(file, kind, file.parent.name, status.st_size, status.st_mtime, in_use=False)


def _read_image_entry(directory: Path) -> CacheEntry:
    locked_files = [file for file in directory.glob(f"*{_USAGE_SUFFIX}") if not _remove_if_unlocked(file)]
    size = sum(file.stat().st_size for file in directory.iterdir() if file.suffix != _USAGE_SUFFIX)
    with (directory / _ORIGIN_FILE).open("a+", encoding="utf-8", errors="replace") as origin:  # may be missing
        origin.seek(0)
        name, last_used = origin.read(), os.fstat(origin.fileno()).st_mtime
    return CacheEntry(directory, "images", name, size, last_used, in_use=bool(locked_files))


def _remove_if_unlocked(file: Path) -> bool:
    """Delete a stale lock file, which a killed job leaves behind. Return False if a job still holds it."""
    with suppress(Timeout):
        with FileLock(file, timeout=0):
            pass  # Windows cannot delete the file while it is locked
        file.unlink(missing_ok=True)
        return True
    return False
