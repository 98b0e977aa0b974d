"""Writers for a miniature copy of each benchmark data set's directory layouts and file formats."""

import bz2
import struct

import h5py
import numpy as np
import scipy.io
from PIL import Image

from samples import select_subset, write_image_directory
from sfda.api.demo import load_mnist_sample
from sfda.benchmarks.suite import Suite

DIGITS = select_subset(load_mnist_sample(), range(40))
PIXELS, LABELS = np.stack(DIGITS.image_sources), np.array(DIGITS.labels, int)
CROPPED_PIXELS = PIXELS[:, 6:22, 6:22]
RGB_PIXELS = PIXELS[..., None].repeat(3, 3)
ONE_HOT = np.eye(10)[LABELS]


def write_idx(directory, suffix="", compress=bytes):
    (directory / "MNIST/raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 40, 28, 28) + PIXELS.tobytes()
        labels = struct.pack(">2i", 2049, 40) + LABELS.astype(np.uint8).tobytes()
        (directory / f"MNIST/raw/{split}-images-idx3-ubyte{suffix}").write_bytes(compress(images))
        (directory / f"MNIST/raw/{split}-labels-idx1-ubyte{suffix}").write_bytes(compress(labels))


def write_libsvm(directory):
    scaled = CROPPED_PIXELS.reshape(40, -1) / 127.5 - 1
    rows = (" ".join(f"{index}:{value:.6f}" for index, value in enumerate(image, 1)) for image in scaled)
    text = "".join(f"{label + 1} {row}\n" for label, row in zip(LABELS, rows, strict=True))
    for name in ("usps.bz2", "usps.t.bz2"):
        (directory / name).write_bytes(bz2.compress(text.encode()))


def write_zip_codes(directory):
    for name in ("zip.train.gz", "zip.test.gz"):
        np.savetxt(directory / name, np.c_[LABELS, CROPPED_PIXELS.reshape(40, -1) / 127.5 - 1])


def write_hdf5(directory):
    with h5py.File(directory / "usps.h5", "w") as file:
        for split in ("train", "test"):
            file[f"{split}/data"], file[f"{split}/target"] = CROPPED_PIXELS.reshape(40, -1) / 255, LABELS


def write_svhn(directory, prefix=""):
    for split in ("train", "test"):
        content = {"X": np.moveaxis(RGB_PIXELS, 0, -1), "y": np.where(LABELS, LABELS, 10)[:, None]}
        scipy.io.savemat(directory / f"{prefix}{split}_32x32.mat", content)


def write_mnist_m(directory):
    for split in ("train", "test"):
        (image_directory := directory / "mnist_m" / f"mnist_m_{split}").mkdir(parents=True)
        for index, pixels in enumerate(RGB_PIXELS):
            Image.fromarray(pixels).save(image_directory / f"{index:08}.png")
        lines = (f"{index:08}.png {label}\n" for index, label in enumerate(LABELS))
        image_directory.with_name(f"{image_directory.name}_labels.txt").write_text("".join(lines))


def write_digit_five(directory):
    (directory := directory / "Digit-Five").mkdir()
    labels = {"label_train": ONE_HOT, "label_test": ONE_HOT}
    cell_array = np.empty((2, 2), object)
    for split in (0, 1):
        cell_array[split, 0], cell_array[split, 1] = PIXELS[:, None] / 255, LABELS[:, None]
    scipy.io.savemat(directory / "mnist_data.mat", {"train_32": PIXELS, "test_32": PIXELS[..., None], **labels})
    scipy.io.savemat(directory / "mnistm_with_label.mat", {"train": RGB_PIXELS, "test": RGB_PIXELS, **labels})
    scipy.io.savemat(directory / "usps_28x28.mat", {"dataset": cell_array})
    parts = {"data": RGB_PIXELS, "label": LABELS[:, None]}
    scipy.io.savemat(
        directory / "syn_number.mat", {f"{split}_{key}": parts[key] for split in ("train", "test") for key in parts}
    )
    write_svhn(directory, "svhn_")


def write_dassl(directory):
    for split in ("train", "test"):
        (image_directory := directory / "digit5" / "usps" / f"{split}_images").mkdir(parents=True)
        for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
            Image.fromarray(pixels).save(image_directory / f"{index:06}_{label}.png")


def write_domains(data_root, suite, pattern, names):
    for name in names:
        write_image_directory(data_root / pattern.format(name), DIGITS, Suite.load(suite).classes[::-1])


def write_domainnet(data_root, list_directory="."):
    """Write 4 of the 345 classes, with the official label indices, which are not in sorted order."""
    suite, root = Suite.load("domainnet"), data_root / "domainnet"
    classes = ["The_Eiffel_Tower", "t-shirt", "zebra", "aircraft_carrier"]
    for name in suite.domains:
        files = sorted(write_image_directory(root / name, DIGITS, classes).rglob("*.png"))
        lines = [f"{file.relative_to(root)} {suite.classes.index(file.parent.name)}\n" for file in files]
        (root / list_directory).mkdir(exist_ok=True)
        (root / list_directory / f"{name}_train.txt").write_text("".join(lines[::2]))
        (root / list_directory / f"{name}_test.txt").write_text("".join(lines[1::2]))


def write_domainnet_126(data_root):
    suite, root = Suite.load("domainnet-126"), data_root / "domainnet"
    for name in suite.domains:
        files = sorted(write_image_directory(root / name, DIGITS, ["The_Eiffel_Tower", "ant"]).rglob("*.png"))
        lines = [f"{file.relative_to(root)} {suite.classes.index(file.parent.name)}\n" for file in files]
        (root / f"{name}_list.txt").write_text("".join(lines))


def write_visda(data_root):
    write_domains(data_root, "visda-c", "visda-2017/{}", ["train", "validation"])
    files = sorted(write_image_directory(data_root / "visda-2017/test", DIGITS, ["trunk01"]).rglob("*.png"))
    lines = (f"trunk01/{file.name} {index % 12}\n" for index, file in enumerate(files))
    (data_root / "visda-2017/test/labelled_image_list.txt").write_text("".join(lines))


PACS, OFFICE = ["art_painting", "cartoon", "photo", "sketch"], ["amazon", "dslr", "webcam"]
LAYOUTS = {
    "digit5": [write_digit_five],
    "pacs": [("PACS/{}", PACS), ("kfold/{}", PACS), ("pacs/images/{}", PACS), ("{}", PACS)],
    "office31": [("office31/{}/images", OFFICE), ("Office-31/{}", OFFICE), ("{}/images", OFFICE)],
    "office-home": [
        ("OfficeHomeDataset_10072016/{}", ["Art", "Clipart", "Product", "Real World"]),
        ("office-home/images/{}", ["Art", "Clipart", "Product", "Real_World"]),
        ("office_home/{}", ["art", "clipart", "product", "real_world"]),
    ],
    "visda-c": [write_visda],
    "domainnet-126": [write_domainnet_126],
    "domainnet": [
        write_domainnet,
        lambda data_root: write_domainnet(data_root, list_directory="splits"),
        ("domain_net/{}", list(Suite.load("domainnet").domains)),
    ],
}


def write_layout(data_root, suite, layout):
    data_root.mkdir(exist_ok=True)
    return layout(data_root) if callable(layout) else write_domains(data_root, suite, *layout)
