"""Concatenate several directories, list files or images into one manifest."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sfda.data.labels.class_indices import get_portable_labels
from sfda.data.sources.manifest import ImageManifest
from sfda.data.sources.reader import read_manifest
from sfda.runtime.errors import InputError, format_truncated_list


def read_manifests(paths: Sequence[Path]) -> ImageManifest:
    """Read `paths` as one manifest. Images are named by full path, since directories may share file names."""
    parts = [read_manifest(path) for path in {path.resolve(): path for path in paths}.values()]
    if len(parts) == 1:
        return parts[0]
    part_files = [{os.path.realpath(str(source)) for source in part.image_sources} for part in parts]
    counts = Counter(file for files in part_files for file in files)
    if duplicates := [file for file, count in counts.items() if count > 1]:
        raise InputError(f"The image sources overlap: {duplicates[0]} is in more than one. Pass each image once.")
    unlabelled = [part for part in parts if part.labels is None]
    error_message = f"{unlabelled[0].origin} has none." if 0 < len(unlabelled) < len(parts) else ""
    label_error = next((part.label_error for part in unlabelled if part.label_error), error_message)
    labels = None if unlabelled else [label for part in parts for label in get_portable_labels(part)]
    origin = format_truncated_list((part.origin for part in parts), separator=" + ")
    sources = [source for part in parts for source in part.image_sources]
    return ImageManifest(origin, list(map(str, sources)), sources, labels, label_error=label_error)
