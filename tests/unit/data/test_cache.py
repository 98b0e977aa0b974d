"""The image cache: invalidation, recovery from corruption, permissions and eviction."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sfda
from sfda.data.cache.decoded_images import get_cache_directory, load_decoded_images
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


def write_grey_images(directory, grey_levels):
    directory.mkdir(parents=True, exist_ok=True)
    for grey_level in grey_levels:
        Image.new("L", (4, 4), grey_level).save(directory / f"{grey_level:03}.bmp")
    return read_manifest(directory)


def open_manifest(manifest):
    indices = list(range(len(manifest)))
    return open_images(load_decoded_images(manifest, RAW), indices, RAW, DeviceContext.from_options("cpu"))


def read_grey_levels(images):
    return images.compute_centre_crops()[:, 9, 9, 0].tolist()


def list_files(directory):
    return [file for file in directory.rglob("*") if file.is_file()]


def truncate_file(file):
    os.truncate(file, file.stat().st_size // 2)


def zero_second_half(file):
    status = file.stat()
    truncate_file(file)
    os.truncate(file, status.st_size)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_cache_is_reused_until_an_image_changes(tmp_path, cache_root, caplog):
    manifest = write_grey_images(tmp_path / "images", [10, 20])
    with caplog.at_level("INFO", "sfda"):
        load_decoded_images(manifest, RAW)
        assert read_grey_levels(open_manifest(manifest)) == [10, 20]
        shutil.copytree(cache_root.rename(tmp_path / "elsewhere"), cache_root, copy_function=shutil.copy)
        assert read_grey_levels(open_manifest(manifest)) == [10, 20]
    assert caplog.text.count("Decoding") == 1

    file, status = manifest.image_sources[0], manifest.image_sources[0].stat()
    Image.new("L", (4, 4), 30).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` and `tar` do
    assert read_grey_levels(open_manifest(manifest)) == [30, 20]
    assert len(list(cache_root.rglob("*.uint8"))) == 1


@pytest.mark.parametrize("corrupt", [truncate_file, zero_second_half, Path.unlink])
def test_any_corrupt_file_is_rebuilt(tmp_path, cache_root, corrupt):
    manifest = write_grey_images(tmp_path / "images", range(1, 9))
    digests = load_decoded_images(manifest, RAW).digests
    assert any(file.suffix == ".uint8" for file in list_files(cache_root))
    for file in list_files(cache_root):
        corrupt(file)
        assert read_grey_levels(open_manifest(manifest)) == list(range(1, 9))
        assert load_decoded_images(manifest, RAW).digests == digests


def test_concatenation_offsets_error_indices(tmp_path):
    parts = [write_grey_images(tmp_path / name, [1, 2]) for name in "ab"]
    parts[1].image_sources[1].unlink()
    assert list(load_decoded_images(ImageManifest.from_parts(parts), RAW).error_messages) == [3]


@pytest.mark.parametrize("variable", ["SFDA_CACHE", "XDG_CACHE_HOME"])
def test_cache_directory_is_private(tmp_path, monkeypatch, variable):
    monkeypatch.delenv("SFDA_CACHE")
    monkeypatch.setenv(variable, str(tmp_path / "open"))
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    for directory in (tmp_path / "open", get_cache_directory()):
        directory.chmod(0o755)
    load_decoded_images(write_grey_images(tmp_path / "images", [1]), RAW)
    assert next((tmp_path / "open").rglob("*.uint8")).is_relative_to(get_cache_directory())
    assert get_cache_directory().stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "open").stat().st_mode & 0o777 == 0o755


def write_features(name, size):
    file = get_cache_directory() / "features" / "encoder" / f"{name}.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(size))
    return file


def test_full_cache_evicts_least_recently_used_entries(tmp_path, cache_root, monkeypatch):
    monkeypatch.setenv("SFDA_CACHE_GB", str(4.5 * IMAGE_BYTES / 1e9))
    a, b, c, d, e = (write_grey_images(tmp_path / name, [1]) for name in "abcde")
    live_images, features = open_manifest(a), write_features("old", IMAGE_BYTES)
    for manifest in (b, c, b, d, e):
        for file in list_files(cache_root):  # age every entry by an hour
            os.utime(file, (0, file.stat().st_mtime - 3600))
        load_decoded_images(manifest, RAW)
    assert not features.exists()
    assert [Path(origin).name for origin in sfda.cache()["origin"]] == ["e", "d", "b", "a"]
    assert read_grey_levels(live_images) == [1]


def test_images_larger_than_the_cache_limit_are_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("SFDA_CACHE_GB", "0")
    parts = [write_grey_images(tmp_path / str(grey_level), [grey_level]) for grey_level in (1, 2)]
    assert read_grey_levels(open_manifest(ImageManifest.from_parts(parts))) == [1, 2]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("SFDA_CACHE_GB", "lots"), ("SFDA_CACHE_GB", "-1"), ("SFDA_CACHE_GB", "nan"), ("SFDA_CACHE", __file__)],
)
def test_invalid_environment_variable_is_named(tmp_path, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(sfda.InputError, match=variable):
        load_decoded_images(write_grey_images(tmp_path / "images", [1]), RAW)


def test_in_memory_images_are_deleted_after_their_run():
    live_images = open_manifest(
        ImageManifest("in memory", ["0"], [np.full((4, 4), 5, np.uint8)], None, is_cached=False)
    )
    assert read_grey_levels(live_images) == [5]
    del live_images
    assert sfda.cache().empty
