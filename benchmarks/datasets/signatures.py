"""A digest of a manifest's image contents and labels. It is unchanged when files are moved or renamed."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from sfda.data.cache.decoded_images import get_file_signature
from sfda.data.cache.eviction import get_cache_directory
from sfda.data.sources.manifest import ImageManifest, ImageSource
from sfda.runtime.files import compute_digest, write_json


def compute_signature(manifest: ImageManifest) -> str:
    """Return the digest of `manifest`. It is cached until a label or a file's metadata changes."""
    cache_key = compute_digest(manifest.labels, list(map(get_file_signature, manifest.image_sources)))
    cache_path = get_cache_directory() / "signatures" / f"{compute_digest(manifest.origin)}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(cache_path.read_text())[cache_key])
    with ThreadPoolExecutor() as pool:
        hashes = list(pool.map(_hash_content, manifest.image_sources))
    signature = compute_digest(sorted(zip(hashes, manifest.labels or hashes, strict=True)))
    if all(hashes):  # a read error may be transient, so it is not cached
        write_json(cache_path, {cache_key: signature})
    return signature


def _hash_content(source: ImageSource) -> str:
    with suppress(OSError):
        return hashlib.sha256(source.read_bytes() if isinstance(source, Path) else source.tobytes()).hexdigest()
    return ""
