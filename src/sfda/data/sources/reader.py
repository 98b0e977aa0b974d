"""Read an image source from a path."""

from pathlib import Path

from sfda.data.sources.directories import read_directory
from sfda.data.sources.list_files import apply_metadata_labels, read_list_file
from sfda.data.sources.manifest import ImageManifest, is_image_name
from sfda.runtime.errors import InputError


def read_manifest(path: Path) -> ImageManifest:
    """Read the manifest of a directory, a list file or one image."""
    if not path.exists():
        raise InputError(f"The directory or list file {path} does not exist.")
    if path.is_file() and is_image_name(path.name):
        return ImageManifest(str(path.resolve()), [path.name], [path], None)
    return apply_metadata_labels(read_directory(path), path) if path.is_dir() else read_list_file(path)
