"""Ambiguous input gives the reference result or a message, never a silently wrong result."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import sfda
from samples import select_subset, write_image_directory
from sfda.cli import app

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="module")
def digits(target):
    return select_subset(target, range(40))


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory, digits):
    return write_image_directory(tmp_path_factory.mktemp("reference"), digits)


def write_images(directory, digits, suffix, write_image):
    for name, pixels, label in zip(digits.names, digits.image_sources, digits.labels, strict=True):
        (directory / label).mkdir(parents=True, exist_ok=True)
        write_image(pixels, directory / label / f"{name}{suffix}")
    return directory


def make_scaled_writer(white, dtype, **options):
    def write_image(pixels, file):
        values = pixels * (white / 255)
        Image.fromarray((values if dtype == np.float32 else values.round()).astype(dtype)).save(file, **options)

    return write_image


def write_16_bit_colour_png(pixels, file):
    """Write 12-bit values in three 16-bit channels, which Pillow cannot do."""
    values = (np.dstack([pixels] * 3) * (4095 / 255)).round().astype(">u2")
    header = struct.pack(">2I5B", *pixels.shape[::-1], 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_alpha_only_png(pixels, file):
    Image.fromarray(np.dstack([np.full_like(pixels, 255)] * 3 + [pixels])).save(file)


def write_with_invalid_exif(pixels, file):
    Image.fromarray(pixels).save(file, exif=b"Exif\0\0nonsense", lossless=True)


IMAGE_WRITERS = {
    "10 bits.png": make_scaled_writer(1023, np.uint16),
    "12 bits.png": make_scaled_writer(4095, np.uint16),
    "12 bits.tif": make_scaled_writer(4095, np.uint16, compression="tiff_lzw"),
    "12 bits in colour.png": write_16_bit_colour_png,
    "8 bits in 32.tif": make_scaled_writer(255, np.int32),
    "floats.tif": make_scaled_writer(1, np.float32),
    "alpha only.png": write_alpha_only_png,
    "bad exif.png": write_with_invalid_exif,
    "bad exif.webp": write_with_invalid_exif,
}


@pytest.mark.parametrize("form", IMAGE_WRITERS)
def test_equivalent_encodings_give_identical_predictions(tmp_path, model, digits, reference_directory, form):
    table = sfda.predict(model, write_images(tmp_path, digits, Path(form).suffix, IMAGE_WRITERS[form]))
    assert table.drop(columns="path").equals(sfda.predict(model, reference_directory).drop(columns="path"))


def test_white_level_is_shared_by_all_images(tmp_path, model, digits):
    for directory, write_image in [
        ("deep", make_scaled_writer(4095, np.uint16)),
        ("bytes", make_scaled_writer(255, np.uint8)),
    ]:
        (tmp_path / directory).mkdir()
        write_image(digits.image_sources[0] // 4, tmp_path / directory / "dark.png")
        write_image(np.full((8, 8), 255), tmp_path / directory / "white.png")
    assert sfda.predict(model, tmp_path / "deep").equals(sfda.predict(model, tmp_path / "bytes"))
    in_memory = sfda.predict(model, [Image.open(file) for file in sorted((tmp_path / "deep").iterdir())])
    assert in_memory["confidence"].equals(sfda.predict(model, tmp_path / "bytes")["confidence"])


def test_ambiguous_white_level_must_be_specified(tmp_path, model, digits, reference_directory):
    write_images(tmp_path, digits, ".png", make_scaled_writer(2550, np.uint16))
    with pytest.raises(sfda.InputError, match=r"maximum value of 2550.*--preprocess white=4095"):
        sfda.evaluate(model, tmp_path)
    with pytest.raises(sfda.InputError, match="exceeds white=1023"):
        sfda.evaluate(model, tmp_path, preprocessing={"white": 1023})
    assert sfda.evaluate(model, tmp_path, preprocessing={"white": "2550"}) == sfda.evaluate(model, reference_directory)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_tiff_orientation_tag_is_applied(tmp_path, model, digits, compression):
    upright = Image.fromarray(digits.image_sources[0]).resize((24, 40))
    upright.save(tmp_path / "a.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.tif", tiffinfo={274: 6}, compression=compression)
    png_confidence, tiff_confidence = sfda.predict(model, tmp_path)["confidence"]
    assert png_confidence == tiff_confidence


def test_blank_images_are_rejected_before_training(tmp_path, digits):
    write_images(tmp_path, digits, ".png", make_scaled_writer(1, np.uint8))
    with pytest.raises(sfda.InputError, match=r"are blank.*from 0 to 1 of 255"):
        sfda.train(tmp_path, "digit-cnn-small", observer=pytest.fail)


def test_many_blank_images_log_warning(tmp_path, model, reference_directory, caplog):
    shutil.copytree(reference_directory, tmp_path / "images")
    for file in sorted((tmp_path / "images").rglob("*.png"))[:20]:
        Image.new("L", (8, 8)).save(file)
    sfda.predict(model, tmp_path / "images")
    assert "are blank" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"mean": "127.5"}, "divide both"), ({"std": "58.4,57.1,57.4"}, "divide both"), ({"grey": True}, "fails on")],
)
def test_invalid_preprocessing_is_rejected(model, overrides, message):
    with pytest.raises(sfda.InputError, match=message):
        sfda.load_model(model, preprocessing=overrides)


@pytest.mark.parametrize("value", [torch.nan, -1])
def test_invalid_running_variance_error_names_buffer(tmp_path, model, digits, value):
    name, variance = next(item for item in model.network.named_buffers() if item[0].endswith("running_var"))
    variance[0] = value
    torch.save(model.network.state_dict(), tmp_path / "w.pth")
    for invalid_model in (model, tmp_path / "w.pth"):
        with pytest.raises(sfda.InputError, match=name):
            sfda.adapt(invalid_model, digits, arch="digit-cnn-small")


def make_class_loader(directory, model, **metadata):
    """Save a checkpoint with `metadata`, and return a function from `classes` to the loaded model's class names."""
    torch.save({"model": model.network.state_dict(), **metadata}, directory / "w.pth")
    return lambda classes: sfda.load_model(directory / "w.pth", arch="digit-cnn-small", classes=classes).classes


@pytest.mark.parametrize(("header", "row"), [("output,name", "{},{}"), ("No.,name", "{},{}"), ("id,name", "{}.0,{}")])
def test_class_table_is_ordered_by_index_column(tmp_path, model, header, row):
    rows = [row.format(WORDS.index(word), word) for word in sorted(WORDS)]
    (tmp_path / "classes.csv").write_text("\n".join([header, *rows]))
    assert sfda.load_model(model, classes=tmp_path / "classes.csv").classes == WORDS


def test_ambiguous_number_prefix_in_class_file_is_rejected(tmp_path):
    (tmp_path / "classes.txt").write_text("2 wheeler\n1 seater\n3 axle\n")
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 3))
    with pytest.raises(sfda.InputError, match=r"'2 wheeler' may be an output index or part of a name.*quote each name"):
        sfda.load_model(network, classes=tmp_path / "classes.txt", preprocessing={"size": 1, "mean": 0, "std": 1})


@pytest.mark.parametrize("names", [[f"grade{number}" for number in range(1, 11)], list("aBcDeFgHiJ")])
def test_ambiguous_class_directory_order_must_be_specified(tmp_path, model, names):
    for name in names:
        (tmp_path / "train" / name).mkdir(parents=True)
    with pytest.raises(sfda.InputError, match=r"(?s)two possible orders.*--classes timm:"):
        make_class_loader(tmp_path, model)(tmp_path / "train")
    assert make_class_loader(tmp_path, model)(f"timm:{tmp_path / 'train'}") == names
    assert make_class_loader(tmp_path, model, classes=names)(tmp_path / "train") == names


def test_names_keyed_by_directory_number_map_through_class_to_idx(tmp_path, model):
    names_by_directory = {str(number): word for number, word in enumerate(WORDS, 1)}
    (tmp_path / "names.json").write_text(json.dumps(names_by_directory))
    load_classes = make_class_loader(
        tmp_path, model, class_to_idx={directory: index for index, directory in enumerate(sorted(names_by_directory))}
    )
    assert load_classes(tmp_path / "names.json") == ["zero", "nine", *WORDS[1:9]]


def test_reordered_stored_class_names_are_rejected(tmp_path, model, model_file):
    named_model = sfda.load_model(model, classes=WORDS)
    for source, classes in [
        (model_file, list("1023456789")),
        (named_model, sorted(WORDS)),
        (named_model, ["nil", *WORDS[:0:-1]]),
    ]:
        with pytest.raises(sfda.InputError, match="omit --classes"):
            sfda.load_model(source, classes=classes)
    with pytest.raises(sfda.InputError, match="omit --classes"):
        make_class_loader(tmp_path, model, classes=WORDS)(sorted(WORDS))
    assert sfda.load_model(named_model, classes=dict(zip(WORDS, sorted(WORDS), strict=True))).classes == sorted(WORDS)


def test_duplicate_class_names_get_index_suffix(tmp_path, model):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(["crane", *WORDS[1:9], "crane"]))}))
    assert sfda.load_model(model, classes=tmp_path / "config.json").classes == ["crane (0)", *WORDS[1:9], "crane (9)"]


def test_split_directories_are_not_classes(tmp_path, model, digits):
    for split in ("train", "val", "test"):
        write_image_directory(tmp_path / split, select_subset(digits, range(4)))
    with pytest.raises(sfda.InputError, match="are splits, not classes"):
        sfda.train(tmp_path, "digit-cnn-small", settings={"epochs": 1})
    with pytest.raises(sfda.InputError, match="are splits, not classes"):
        sfda.load_model(model, classes=tmp_path)
    assert len(sfda.predict(model, tmp_path)) == 12


@pytest.fixture
def data_root(tmp_path, digits):
    (tmp_path / "images").mkdir()
    for name, pixels in zip(digits.names, digits.image_sources, strict=True):
        Image.fromarray(pixels).save(tmp_path / "images" / f"é{name}.png")
    return tmp_path


def format_list(digits, header, format_row):
    return "\n".join([*header, *map(format_row, digits.names, map(int, digits.labels))])


LIST_FORMATS = {
    "names and ids": (["filename,class_id,class_name"], lambda stem, y: f"images/é{stem}.png,{9 - y},{WORDS[y]}"),
    "corrected predictions": (["path,label,true_label"], lambda stem, y: f"images/é{stem}.png,one,{WORDS[y]}"),
    "ids": ([",id,label"], lambda stem, y: f"{stem},é{stem},{WORDS[y]}"),
    "float labels": (["path,label"], lambda stem, y: f"images/é{stem}.png,{y}.0"),
    "one-hot columns": (
        [",".join(["image", "age", *sorted(WORDS)])],
        lambda stem, y: ",".join([f"é{stem}", "30", *(str(float(word == WORDS[y])) for word in sorted(WORDS))]),
    ),
    "JSON Lines": ([], lambda stem, y: json.dumps({"label": y, "file_name": f"images/é{stem}.png"})),
}


@pytest.mark.parametrize(
    ("form", "encoding"), [*((form, "utf-8") for form in LIST_FORMATS), ("ids", "cp1252"), ("names and ids", "utf-16")]
)
def test_list_formats_give_identical_accuracy(data_root, model, digits, form, encoding):
    (data_root / "list").write_bytes(format_list(digits, *LIST_FORMATS[form]).encode(encoding))
    assert sfda.evaluate(model, data_root / "list", classes=WORDS)["overall"] == sfda.evaluate(model, digits)["overall"]


def test_directory_labels_come_from_metadata_file(data_root, model, digits):
    (data_root / "metadata.jsonl").write_text(format_list(digits, *LIST_FORMATS["JSON Lines"]))
    assert sfda.evaluate(model, data_root) == sfda.evaluate(model, digits)
    shutil.copy(data_root / "images/é0.png", data_root / "images/new.png")
    with pytest.raises(sfda.InputError, match=r"metadata\.jsonl has no label for images/new\.png"):
        sfda.evaluate(model, data_root)


@pytest.mark.parametrize("separator", [",", " "])
def test_unrecognised_numeric_column_is_not_read_as_labels(data_root, model, digits, separator):
    text = format_list(digits, ["filename,camera"], lambda name, _: f"images/é{name}.png,{int(name) % 3}")
    (data_root / "list").write_text(text.replace(",", separator))
    with pytest.raises(sfda.InputError, match=r"no labels.*\(camera\).*name it `label`"):
        sfda.evaluate(model, data_root / "list")


def test_id_matching_two_images_is_rejected(data_root, model, digits):
    shutil.copytree(data_root / "images", data_root / "test")
    (data_root / "list").write_text(format_list(digits, *LIST_FORMATS["ids"]))
    with pytest.raises(sfda.InputError, match=r"matches several images: images/é0\.png, test/é0\.png"):
        sfda.predict(model, data_root / "list")


@pytest.mark.parametrize("paths", [["/gone/site/é0.png"], ["/gone/a/images/é0.png", "/gone/b/images/é0.png"]])
def test_missing_image_is_not_replaced_by_file_of_same_name(data_root, model, paths):
    (data_root / "images/list").write_text("\n".join(paths))
    with pytest.raises(sfda.InputError, match=r"such as /gone/.*, are not in"):
        sfda.predict(model, data_root / "images/list")


def test_multiple_directories_are_concatenated(tmp_path, model, digits):
    directories = [
        write_image_directory(tmp_path / str(start), select_subset(digits, range(start, start + 20)))
        for start in (0, 20)
    ]
    assert sfda.evaluate(model, directories) == sfda.evaluate(model, digits)
    assert all(Path(path).is_file() for path in sfda.predict(model, directories)["path"])
    with pytest.raises(sfda.InputError, match="overlap"):
        sfda.predict(model, [tmp_path, directories[0]])


def test_images_option_is_repeatable(tmp_path, model_file, digits):
    first, second = (
        write_image_directory(tmp_path / str(start), select_subset(digits, range(start, start + 20)))
        for start in (0, 20)
    )
    arguments = ["predict", "--model", model_file, "--images", first, "--images", second, "--out", tmp_path / "p.csv"]
    assert "Wrote 40 predictions" in CliRunner().invoke(app, list(map(str, arguments))).output


def test_wrong_class_order_logs_warning_before_training(tmp_path, model, target, caplog):
    images, shuffled = write_image_directory(tmp_path, target, WORDS), sfda.load_model(model, classes=sorted(WORDS))
    sfda.evaluate(model, images, classes=WORDS)
    assert "order" not in caplog.text
    sfda.evaluate(shuffled, images)
    assert "in another order" in caplog.text
    caplog.clear()
    log_snapshots = []
    sfda.adapt(
        shuffled, images, method="shot", settings={"epochs": 1}, observer=lambda _: log_snapshots.append(caplog.text)
    )
    assert "in another order" in log_snapshots[0]
