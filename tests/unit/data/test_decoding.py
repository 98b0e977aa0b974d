import shutil

import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from sfda.api.demo import load_mnist_sample
from sfda.data.cache.decoded_images import load_decoded_images
from sfda.data.decode.decoding import decode_image
from sfda.data.sources.directories import read_directory
from sfda.data.sources.reader import read_manifest
from sfda.evaluation.domain import Domain
from sfda.models.digit_cnn import PREPROCESSING
from sfda.runtime.errors import InputError


def make_preprocessing(side, **overrides):
    return PREPROCESSING.apply_overrides({"resize": side, "size": side} | overrides)


def make_transparent(grey):
    """Return a black RGBA image whose alpha channel is the inverse of `grey`."""
    return Image.merge("RGBA", [Image.new("L", grey.size)] * 3 + [grey.point(lambda value: 255 - value)])


def save_rotated(grey, file):
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif.tobytes())


def save_with_preview(grey, file):
    with TiffImagePlugin.AppendingTiffWriter(file, True) as pages:
        grey.save(pages, "tiff")
        pages.newFrame()
        grey.resize((4, 4)).save(pages, "tiff", tiffinfo={254: 1})


IMAGE_WRITERS = {
    "iphone.heic": lambda grey, file: grey.convert("RGB").save(file, quality=95),
    "rotated.heic": lambda grey, file: save_rotated(grey.resize((112, 112), Image.Resampling.LANCZOS), file),
    "really-a-heic.jpg": lambda grey, file: grey.convert("RGB").save(file, "heif", quality=95),
    "with a depth map.jpg": lambda grey, file: grey.save(file, "mpo", save_all=True, append_images=[grey.rotate(90)]),
    "progressive.jpg": lambda grey, file: grey.save(file, progressive=True),
    "corrupt exif.jpg": lambda grey, file: grey.save(file, exif=b"Exif\0\0nonsense"),
    "corrupt profile.jpg": lambda grey, file: grey.save(file, icc_profile=b"nonsense"),
    "with a preview.tif": save_with_preview,
    "fax.tif": lambda grey, file: (
        grey.resize((448, 448), Image.Resampling.LANCZOS).convert("1").save(file, compression="group4")
    ),
    "16-bit.pgm": lambda grey, file: Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(file),
    "web.webp": lambda grey, file: make_transparent(grey).save(file),
    "grey.png": lambda grey, file: grey.save(file),
    "palette.gif": lambda grey, file: grey.convert("P").save(file),
    "transparent.png": lambda grey, file: make_transparent(grey).save(file),
    "cmyk.tif": lambda grey, file: grey.convert("CMYK").save(file),
    "cmyk.jpg": lambda grey, file: grey.convert("CMYK").save(file, quality=100),
    "16-bit.png": lambda grey, file: Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(file),
    "rotated.jpg": save_rotated,
    "rotated.tif": save_rotated,
    "large.jpg": lambda grey, file: grey.resize((840, 560), Image.Resampling.LANCZOS).save(file),
    "really-a-png.jpg": lambda grey, file: grey.save(file, "png"),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_image_formats_decode_to_the_displayed_pixels(tmp_path, name):
    digit = load_mnist_sample().image_sources[0]
    IMAGE_WRITERS[name](Image.fromarray(digit), tmp_path / name)
    pixels = np.frombuffer(decode_image(tmp_path / name, make_preprocessing(28)), np.uint8).reshape(28, 28, 3)
    assert np.abs(pixels.astype(int) - digit[..., None]).mean() < 8  # resampling twice blurs a little


def test_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = (
        srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    )  # swaps the red and blue primaries
    Image.new("RGB", (2, 2), (200, 100, 0)).save(tmp_path / "wide.png", icc_profile=swapped)
    assert list(decode_image(tmp_path / "wide.png", make_preprocessing(1))) == pytest.approx([0, 100, 200], abs=1)


def test_multi_page_tiff_is_rejected(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "scan.tif", save_all=True, append_images=[Image.new("L", (4, 4))])
    assert "2 pages" in load_decoded_images(read_directory(tmp_path), make_preprocessing(4)).error_messages[0]


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (333, 7)])
def test_extreme_shapes_can_be_cropped(shape):
    assert set(decode_image(np.full(shape, 9, np.uint8), make_preprocessing(16, fit="crop"))) == {9}


def test_unreadable_images_are_listed_and_can_be_skipped(tmp_path, target_directory, cpu):
    shutil.copytree(target_directory / "0", tmp_path / "images")
    readable_names = sorted(f"images/{file.name}" for file in (tmp_path / "images").iterdir())
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("not an image")
    Image.effect_noise((64, 64), 50).save(tmp_path / "truncated.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "truncated.jpg").read_bytes()[:900])
    unreadable_names = ["missing1.png", "missing2.png", "missing3.png", "empty.png", "text.png", "truncated.jpg"]
    (tmp_path / "mixed.txt").write_text("\n".join(readable_names[:5] + unreadable_names + readable_names[5:]))
    (tmp_path / "readable.txt").write_text("\n".join(readable_names))

    with pytest.raises(InputError, match="6 of") as error:
        Domain.from_manifest(read_manifest(tmp_path / "mixed.txt"), PREPROCESSING, cpu)
    assert all(f"{name}: " in str(error.value) for name in unreadable_names)
    skipped, clean = (
        Domain.from_manifest(read_manifest(tmp_path / name), PREPROCESSING, cpu, True)
        for name in ("mixed.txt", "readable.txt")
    )
    assert skipped.get_unlabelled_manifest().names == clean.get_unlabelled_manifest().names
    assert skipped.images.compute_centre_crops().equal(clean.images.compute_centre_crops())
