"""Export of synthetic images as PNG files."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from sfda.methods.base import SyntheticImages
from sfda.runtime.files import escape_file_name, write_atomically
from sfda.runtime.results import SYNTHETIC_OUTPUT_NAMES

IMAGE_DIRECTORY, SHEET_FILE = SYNTHETIC_OUTPUT_NAMES
TILE_SIZE, PAIRS_PER_CLASS, LEFT_MARGIN = 96, 6, 140


def save_synthetic(synthetic: SyntheticImages, classes: list[str], output_directory: Path) -> None:
    """Write one PNG per image, grouped by class, and a contact sheet to `output_directory`."""
    shutil.rmtree(output_directory / IMAGE_DIRECTORY, ignore_errors=True)
    for index, (pixels, label) in enumerate(zip(synthetic.pixels.numpy(), synthetic.labels.tolist(), strict=True)):
        file = output_directory / IMAGE_DIRECTORY / escape_file_name(classes[label]) / f"{index:05d}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(file, compress_level=1)
    with write_atomically(output_directory / SHEET_FILE) as temporary_file:
        _draw_contact_sheet(synthetic, classes).save(temporary_file, "png")


def _draw_contact_sheet(synthetic: SyntheticImages, classes: list[str]) -> Image.Image:
    """Draw one row per class, with each synthetic image to the right of its initial image."""
    labels, pair_width, row_height = synthetic.labels.numpy(), 2 * TILE_SIZE + 12, TILE_SIZE + 6
    present_labels = np.unique(labels)
    sheet = Image.new("RGB", (LEFT_MARGIN + PAIRS_PER_CLASS * pair_width, len(present_labels) * row_height), "white")
    draw = ImageDraw.Draw(sheet)
    for row, label in enumerate(present_labels):
        top = row * row_height
        draw.text((6, top + TILE_SIZE // 2), classes[label][:18], "black", anchor="lm", font_size=14)
        for column, index in enumerate(np.flatnonzero(labels == label)[:PAIRS_PER_CLASS]):
            for pair_index, images in enumerate((synthetic.initial_pixels, synthetic.pixels)):
                tile = Image.fromarray(images[index].numpy()).resize((TILE_SIZE, TILE_SIZE))
                sheet.paste(tile, (LEFT_MARGIN + column * pair_width + pair_index * TILE_SIZE, top))
    return sheet
