"""The image cache under both loaders, and from other processes."""

import errno
import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from PIL import Image

import sfda
from samples import require_dependency, run_cli
from sfda.data.cache.decoded_images import get_cache_directory, load_decoded_images
from sfda.data.decode import decoding
from sfda.data.preprocessing import Preprocessing
from sfda.data.sources.manifest import ImageManifest
from sfda.data.sources.reader import read_manifest
from sfda.data.stores import open_images
from sfda.runtime.devices import DeviceContext

RAW = Preprocessing(resize=64, size=64, mean=(0, 0, 0), std=(1 / 255,) * 3)
IMAGE_BYTES = 64 * 64 * 3


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("SFDA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["resident", "ffcv"])
def loader(request):
    require_dependency(request.param == "resident" or importlib.util.find_spec("ffcv"), "FFCV")
    return request.param


def write_grey_images(directory, grey_levels):
    directory.mkdir(parents=True, exist_ok=True)
    for grey_level in grey_levels:
        Image.new("L", (4, 4), grey_level).save(directory / f"{grey_level:03}.bmp")
    return read_manifest(directory)


def open_manifest(manifest, loader="resident"):
    indices = list(range(len(manifest)))
    return open_images(load_decoded_images(manifest, RAW), indices, RAW, DeviceContext.from_options("cpu", loader))


def read_grey_levels(images):
    return images.compute_centre_crops()[:, 9, 9, 0].tolist()


def list_files(directory):
    return [file for file in directory.rglob("*") if file.is_file()]


def write_features(name, size):
    file = get_cache_directory() / "features" / "encoder" / f"{name}.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(size))
    return file


@pytest.mark.parametrize("loader", ["ffcv"], indirect=True)
def test_corrupt_beton_file_is_rebuilt(tmp_path, cache_root, loader):
    manifest = write_grey_images(tmp_path / "images", range(1, 9))
    open_manifest(manifest, loader)
    [file] = cache_root.rglob("*.beton")
    status = file.stat()
    file.write_bytes(file.read_bytes()[: status.st_size // 2].ljust(status.st_size, b"\0"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read_grey_levels(open_manifest(manifest, loader)) == list(range(1, 9))


@contextmanager
def inject_stale_handles(count):
    """Fail the next `count` reads of 002.bmp with ESTALE, as NFS does, without changing the file."""
    errors, decode_image = [OSError(errno.ESTALE, os.strerror(errno.ESTALE))] * count, decoding.decode_image

    def decode_or_fail(file, preprocessing):
        if errors and file.name == "002.bmp":
            raise errors.pop()
        return decode_image(file, preprocessing)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "decode_image", decode_or_fail)
        yield errors


def test_transient_read_error_is_retried(tmp_path):
    with inject_stale_handles(1) as pending_errors:
        assert not load_decoded_images(write_grey_images(tmp_path / "images", [1, 2, 3]), RAW).error_messages
    assert not pending_errors


def test_read_error_is_not_cached_across_runs(tmp_path, loader):
    manifest = write_grey_images(tmp_path / "images", [1, 2, 3])
    with inject_stale_handles(100):
        incomplete = load_decoded_images(manifest, RAW)
        live_images = open_images(incomplete, [0, 2], RAW, DeviceContext.from_options("cpu", loader))
    assert list(incomplete.error_messages) == [1]
    assert read_grey_levels(open_manifest(manifest, loader)) == [1, 2, 3]
    expected_digests = load_decoded_images(write_grey_images(tmp_path / "copy", [1, 2, 3]), RAW).digests
    assert load_decoded_images(manifest, RAW).digests == expected_digests
    assert read_grey_levels(live_images) == [1, 3]


def test_entry_in_use_survives_a_source_change(tmp_path, cache_root, loader):
    manifest = write_grey_images(tmp_path / "images", [1, 2])
    live_images = open_manifest(manifest, loader)
    entry_files = list_files(cache_root)
    manifest.image_sources[0].chmod(0o400)
    load_decoded_images(manifest, RAW)
    assert all(file.exists() for file in entry_files)
    assert read_grey_levels(live_images) == [1, 2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_concatenated_domains_are_cached_once(tmp_path, cache_root, loader, device):
    a, b, c = (write_grey_images(tmp_path / str(first), range(first, first + 9)) for first in (10, 20, 30))
    for parts in ([a], [a, b], [c, b], [a, b, c]):
        load_decoded_images(ImageManifest.from_parts(parts), RAW)
    assert sum(file.stat().st_size for file in cache_root.rglob("*.uint8")) == 27 * IMAGE_BYTES

    grey_levels, order = [*range(30, 39), *range(10, 19)], torch.randperm(18).tolist()
    decoded = load_decoded_images(ImageManifest.from_parts([c, a]), RAW)
    images = open_images(decoded, order, RAW, DeviceContext.from_options(device, loader))
    assert read_grey_levels(images) == [grey_levels[index] for index in order]


def test_clear_preserves_entries_in_use_and_user_files(tmp_path, cache_root):
    write_grey_images(cache_root / "images" / "cats", [7])
    (cache_root / "features" / "mine").mkdir(parents=True)
    (cache_root / "features" / "mine" / "user.safetensors").touch()
    user_files, features = list_files(cache_root), write_features("some", 10)
    os.utime(write_features("partial", 10).rename(features.with_name(".killed.partial")), (0, 0))
    load_decoded_images(write_grey_images(tmp_path / "deleted", [1]), RAW)
    shutil.rmtree(tmp_path / "deleted")
    live_images = open_manifest(write_grey_images(tmp_path / "used", [2]))
    assert set(sfda.cache()["origin"]) == {"encoder", str(tmp_path / "deleted"), str(tmp_path / "used")}

    output = run_cli("cache", "--clear", check=True).stdout
    assert [line.split()[2:] for line in output.splitlines()[2:-2]] == [["in", "use", "images", str(tmp_path / "used")]]
    assert not features.exists()
    assert read_grey_levels(live_images) == [2]
    del live_images
    assert sfda.cache(clear=True).empty
    assert {file for file in list_files(cache_root) if file.name != "lock"} == set(user_files)


def test_listing_the_cache_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, sfda; sfda.cache(); assert 'torch' not in sys.modules"], check=True
    )
