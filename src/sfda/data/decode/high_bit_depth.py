"""Images with more than 8 bits per channel. Files do not record the white level: 12-bit data is stored in 16 bits."""

import io
import math
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from sfda.runtime.errors import InputError

_UINT16_MAX = 2**16 - 1
_WHITE_LEVELS = [2**bits - 1 for bits in (1, 8, 10, 12, 14)]
WHITE_LEVEL_HINT = "Set the white level, as in --preprocess white={}, or save the images with 8 bits."


def is_high_depth(image: Image.Image) -> bool:
    """Return True if `image` has more than 8 bits per channel. Call this before `image.load()`."""
    return image.mode.startswith(("I", "F")) or _get_raw_mode(image).startswith(("RGB;16", "RGBA;16"))


def read_pixels(image: Image.Image) -> NDArray[Any]:
    """Return the unscaled greyscale or RGB values."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    assert isinstance(image, ImageFile.ImageFile)
    assert image.fp
    low_bytes = _read_low_bytes(image.fp)
    return (np.asarray(image).astype(np.uint16) << 8 | low_bytes)[..., :3]


def _get_raw_mode(image: Image.Image) -> str:
    if not (isinstance(image, ImageFile.ImageFile) and image.format in ("PNG", "TIFF") and image.tile):
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _read_low_bytes(file: IO[bytes]) -> NDArray[np.uint8]:
    """Read the low bytes of 16-bit colour by swapping the byte order, since Pillow retains only the high bytes."""
    file.seek(0)
    with Image.open(io.BytesIO(file.read())) as image:
        raw_mode = _get_raw_mode(image)
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")  # N (native) is little-endian
        image.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in image.tile
        ]
        return np.asarray(image)


def infer_white_level(peak: float) -> int | None:
    """Return the white level if `peak` is within 5% below a common level, or needs more than 14 bits."""
    if _WHITE_LEVELS[-1] < peak <= _UINT16_MAX:
        return _UINT16_MAX
    return next((white for white in _WHITE_LEVELS if 0.95 * white <= peak <= white), None)


def suggest_white_level(peak: float) -> int:
    return next((white for white in (*_WHITE_LEVELS, _UINT16_MAX) if peak <= white), math.ceil(peak))


def find_peak(arrays: Iterable[NDArray[Any]]) -> float:
    """Return the maximum finite value of `arrays`. Stop early once it implies the full 16-bit range."""
    peak = 0.0
    for array in arrays:
        peak = max(peak, float(array.max(initial=0, where=np.isfinite(array))))
        if infer_white_level(peak) == _UINT16_MAX:
            break
    return peak


def convert_to_8bit(image: Image.Image, white: float | None) -> Image.Image:
    """Scale [0, `white`] to [0, 255]. If `white` is None, `image` must use the full 16-bit range."""
    pixels = read_pixels(image)
    if not np.isfinite(pixels).all():
        raise InputError("some pixel values are not finite")
    minimum, peak = float(pixels.min()), float(pixels.max())
    hint = WHITE_LEVEL_HINT.format(suggest_white_level(peak))
    if white is None and peak > 0 and infer_white_level(peak) != _UINT16_MAX:
        raise InputError(f"cannot infer the white level from the maximum pixel value {peak:g}. {hint}")
    white = white or _UINT16_MAX
    if peak > 1.01 * white:
        raise InputError(f"the maximum pixel value {peak:g} exceeds white={white:g}. {hint}")
    if minimum < -0.01 * white:
        raise InputError(f"the minimum pixel value {minimum:g} is negative. Save the image with 8 bits.")
    scaled = Image.fromarray((pixels * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled
