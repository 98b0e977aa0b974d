"""The resident loader, and streaming through FFCV."""

import importlib.util
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from samples import SHORT_SETTINGS, adapt_to_last_epoch, has_equal_weights, require_dependency, run_cli, write_suite
from sfda.data.augmentation import CLEAN
from sfda.data.cache.decoded_images import load_decoded_images
from sfda.data.preprocessing import Preprocessing
from sfda.data.samplers import make_shuffled_batches
from sfda.data.sources.manifest import ImageManifest
from sfda.data.stores import open_images
from sfda.runtime.devices import DeviceContext

RAW = Preprocessing(resize=8, size=8, mean=(0, 0, 0), std=(1 / 255,) * 3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def ffcv():
    require_dependency(importlib.util.find_spec("ffcv"), "FFCV")


def make_indexed_images(origin, image_count=70, side=8):
    """Return decoded images whose grey level is their index."""
    pixels = np.arange(image_count, dtype=np.uint8)[:, None, None].repeat(side, 1).repeat(side, 2)
    return load_decoded_images(
        ImageManifest.from_arrays(origin, pixels, np.zeros(image_count, int)), RAW.apply_overrides({"resize": side})
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loader", ["resident", "ffcv"])
def test_batch_pixels_match_batch_indices(request, loader, device):
    if loader == "ffcv":
        request.getfixturevalue("ffcv")
    rows = torch.randperm(70)
    images = open_images(make_indexed_images("indexed"), rows.tolist(), RAW, DeviceContext.from_options(device, loader))
    thread_counts = threading.active_count(), torch.get_num_threads()
    next(images.batches(make_shuffled_batches(images.indices(), 16), [CLEAN]))  # abandon an epoch after one batch
    for image_count in (70, 5, 1, 0):
        indices, visited_indices = torch.randperm(70)[:image_count], set()
        for batch in images.batches(make_shuffled_batches(indices.to(device), 16), [CLEAN]):
            assert batch.views()[0, :, 1, 3, 5].round().tolist() == rows[batch.index.cpu()].tolist()
            visited_indices.update(batch.index.tolist())
        assert visited_indices == set(indices.tolist())
    assert (threading.active_count(), torch.get_num_threads()) == thread_counts


@pytest.mark.parametrize("method", [name for name in SHORT_SETTINGS if name != "source"])
def test_ffcv_and_resident_images_give_the_same_model(ffcv, model, target, method):
    resident, streamed = (
        adapt_to_last_epoch(model, target, method=method, settings=SHORT_SETTINGS[method], device="cpu", loader=loader)
        for loader in ("resident", "ffcv")
    )
    assert not has_equal_weights(resident.model, model)
    assert has_equal_weights(resident.model, streamed.model)
    assert resident.predictions.equals(streamed.predictions)


def test_concurrent_jobs_pack_a_file_once(ffcv, caplog):
    from sfda.data.streaming import pack_beton

    [part] = make_indexed_images("packed together").parts
    with caplog.at_level("INFO", "sfda"), ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(pack_beton, [part] * 6))) == 1
    assert caplog.text.count("Packing") == 1


def test_failed_write_raises_and_leaves_no_file(ffcv):
    from sfda.data.streaming import pack_beton

    [part], limits = make_indexed_images("disk full", 250, 64).parts, resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21 + 2**19, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            pack_beton(part)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not {file.suffix for file in part.file.parent.iterdir()} & {".beton", ".partial"}


def test_out_of_range_row_raises(ffcv):
    from sfda.data.streaming import StreamingStore

    with pytest.raises(IndexError, match=r"rows must be in \[0, 70\)"):
        next(StreamingStore(make_indexed_images("indexed"), torch.device("cpu")).fetch_rows(torch.tensor([[0, 70]])))


PEAK_MEMORY_SCRIPT = """
import threading, time, torch
from pathlib import Path
from sfda.data.cache.decoded_images import CachedPart, DecodedImages
from sfda.data.cache.eviction import TEMPORARY_PREFIX, CacheEntryLock
from sfda.data.streaming import StreamingStore

def sample_memory():  # anonymous memory only, since the kernel can reclaim the page cache
    while True:
        rss_samples.append(int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]))
        time.sleep(0.005)

rss_samples = [0]
threading.Thread(target=sample_memory, daemon=True).start()
for image_count in (5_000, 100_000):
    part = CachedPart(CacheEntryLock(f"{TEMPORARY_PREFIX}{image_count}", "blank"), (64, 64, 3), [""] * image_count, {})
    with part.file.open("wb") as pixels:
        pixels.truncate(image_count * 64 * 64 * 3)
    store = StreamingStore(DecodedImages([part], part.digests, {}), torch.device("cpu"))
    assert sum(len(pixels) for pixels, _ in store.fetch_rows(torch.randperm(image_count).view(-1, 100))) == image_count
    print(max(rss_samples) / 1024)
"""


@pytest.mark.long
def test_packing_and_streaming_do_not_load_all_pixels(ffcv):
    process = subprocess.run([sys.executable, "-c", PEAK_MEMORY_SCRIPT], capture_output=True, text=True, check=True)
    small_peak, large_peak = map(float, process.stdout.split())
    assert large_peak - small_peak < 95  # MB: FFCV's index takes under 1 kB per image, and the pixels 12 kB


@pytest.mark.long
def test_sweep_reuses_the_files_from_data_pack(ffcv, tmp_path, monkeypatch):
    monkeypatch.setenv("SFDA_CACHE", str(tmp_path / "cache"))
    suite = write_suite(tmp_path / "data")
    run_cli("data", "pack", suite, "--data", suite.parent, "--tasks", "mnist:uci", check=True)
    assert len(list(tmp_path.rglob("*.beton"))) == 2
    sweep_options = ("--tasks", "mnist:uci", "--methods", "source", "--loader", "ffcv")
    process = run_cli("run", suite, "--data", suite.parent, "--out", tmp_path / "out", *sweep_options, check=True)
    assert "Packing" not in process.stderr
    assert len(list(tmp_path.rglob("*.beton"))) == 2
