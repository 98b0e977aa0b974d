"""Input size limits. Each exceeds realistic use, and is checked before the work that it would overload."""

from sfda.runtime.errors import InputError

MAX_PIXEL_COUNT = 400_000_000  # per image file: twice that of the largest phone sensors
MAX_IMAGE_SIDE = 4096  # after resizing
MAX_IMAGE_COUNT = 20_000_000  # per directory, list file or data set: ImageNet-21k has 14 million
MAX_CLASS_COUNT = 25_000  # ImageNet-21k has 21,841
MAX_SUGGESTION_COUNT = 2000  # images per `suggest` call
MAX_LIST_FILE_BYTES = 100 * MAX_IMAGE_COUNT
MAX_CLASS_FILE_BYTES = 1000 * MAX_CLASS_COUNT
MAX_TOML_BYTES = MAX_CLASS_FILE_BYTES  # a suite may list its classes


def check_limit(limit: int, count: int, unit: str, subject: object) -> None:
    if count > limit:
        raise InputError(f"{subject} has more than {limit:,} {unit}, which is sfda's limit.")
