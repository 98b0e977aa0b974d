"""Input size limits, and out-of-memory and disk-full errors."""

import resource
import struct
import zlib
from functools import partial

import pytest
import torch
from PIL import Image

import sfda
from samples import SHORT_SETTINGS, adapt_to_last_epoch, has_equal_weights, run_cli, to_set_flags
from sfda.runtime import limits


def test_oversized_image_is_rejected_from_header(tmp_path, model):
    Image.new("L", (1, 1)).save(tmp_path / "huge.png")
    content = bytearray((tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">2I", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(sfda.InputError, match=r"huge\.png: the image has more than 400,000,000 pixels"):
        sfda.predict(model, tmp_path)


@pytest.mark.filterwarnings("error")
def test_200_megapixel_image_loads_and_pillow_limit_is_restored(tmp_path, model):
    Image.new("L", (16_320, 12_240)).save(tmp_path / "phone.jpg")
    original_limit = Image.MAX_IMAGE_PIXELS
    assert len(sfda.predict(model, tmp_path / "phone.jpg")) == 1
    assert original_limit == Image.MAX_IMAGE_PIXELS


def test_image_and_class_count_limits_are_enforced(tmp_path, model, target_directory, monkeypatch):
    (tmp_path / "long.txt").write_text("\n" * (limits.MAX_IMAGE_COUNT + 1))
    with (tmp_path / "large.txt").open("w") as sparse_file:
        sparse_file.truncate(limits.MAX_LIST_FILE_BYTES + 1)
    for images, message in [
        (tmp_path / "long.txt", "20,000,000 lines"),
        (tmp_path / "large.txt", "bytes"),
        (torch.zeros(1, 3, 8, 8).expand(limits.MAX_IMAGE_COUNT + 1, -1, -1, -1), "20,000,000 images"),
    ]:
        with pytest.raises(sfda.InputError, match=f"{message}, which is sfda's limit"):
            sfda.predict(model, images)
    with pytest.raises(sfda.InputError, match="25,000 classes"):
        sfda.Classifier(model.network, list(map(str, range(limits.MAX_CLASS_COUNT + 1))), model.preprocessing)
    monkeypatch.setattr(limits, "MAX_IMAGE_COUNT", 199)
    with pytest.raises(sfda.InputError, match="199 files"):
        sfda.predict(model, target_directory)


def test_insufficient_cache_space_is_detected_before_decoding(tmp_path, model, target_directory):
    (tmp_path / "a.png").touch()
    (tmp_path / "list.txt").write_text("a.png\n" * 200_000)  # 10 TB at this size
    with pytest.raises(sfda.InputError, match="set SFDA_CACHE"):
        sfda.adapt(model, tmp_path / "list.txt", preprocessing={"resize": 4096})


def test_full_disk_reports_error_and_run_resumes(tmp_path, model_file, target_directory):
    expected = adapt_to_last_epoch(model_file, target_directory, settings=SHORT_SETTINGS["consensus"], device="cpu")
    arguments = ["adapt", "--model", model_file, "--images", target_directory, "--out", tmp_path]
    arguments += ["--device", "cpu", "--select", "last", "--no-report", *to_set_flags(SHORT_SETTINGS["consensus"])]
    size_limit = 630_000  # bytes: enough for model.safetensors, but not for the slightly larger model.pth
    process = run_cli(
        *arguments, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size_limit, size_limit))
    )
    assert (process.returncode, process.stderr.splitlines()[-1][:24]) == (2, "Error: The disk is full.")
    assert [file.name for file in tmp_path.iterdir()] == [".unfinished"]
    assert "refine" not in run_cli(*arguments, check=True).stderr
    assert has_equal_weights(sfda.load_model(tmp_path / "model.safetensors"), expected.model)
    assert not has_equal_weights(expected.model, sfda.load_model(model_file))


@pytest.mark.parametrize(
    ("device", "message"),
    [("cpu", "machine ran out of memory"), pytest.param("cuda", "GPU ran out of memory", marks=pytest.mark.gpu)],
)
def test_out_of_memory_reports_error_and_run_resumes(tmp_path, model, target, device, message):
    def allocate_huge_tensor(epoch):
        if epoch.stage == "final":
            torch.empty(2**50, device=device)

    options, stages = {"settings": SHORT_SETTINGS["consensus"], "device": device, "report": False}, []
    with pytest.raises(sfda.InputError, match=f"{message}.*rerun the command to resume"):
        sfda.adapt(model, target, tmp_path, observer=allocate_huge_tensor, **options)
    sfda.adapt(model, target, tmp_path, observer=lambda epoch: stages.append(epoch.stage), **options)
    assert set(stages) == {"final"}
