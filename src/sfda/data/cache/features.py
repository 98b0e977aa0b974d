"""The cache of a frozen encoder's features, keyed by pixel digest so that data sets share them."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from sfda.data.cache.eviction import evict_entries, get_cache_directory
from sfda.runtime.files import escape_file_name, write_atomically


@dataclass(frozen=True)
class FeatureCache:
    encoder: str

    @property
    def directory(self) -> Path:
        return get_cache_directory() / "features" / escape_file_name(self.encoder)

    def read_features(self, digests: Iterable[str]) -> dict[str, Tensor]:
        """Return the cached features of `digests`. Corrupt or concurrently deleted files are skipped."""
        missing = set(digests)
        features: dict[str, Tensor] = {}
        for file in sorted(self.directory.glob("*.safetensors")):
            with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(file, "pt") as reader:
                file_digests = reader.metadata()["digests"].split()
                if not missing.isdisjoint(file_digests) and _make_file_name(content := file.read_bytes()) == file.name:
                    rows = zip(file_digests, safetensors.torch.load(content)["features"], strict=True)
                    features |= {digest: row for digest, row in rows if digest in missing}
                    missing.difference_update(file_digests)
                    file.touch()  # eviction is by mtime
        return features

    def write_features(self, digests: list[str], features: Tensor) -> None:
        content = safetensors.torch.save({"features": features}, {"digests": " ".join(digests)})
        evict_entries(len(content))
        with write_atomically(self.directory / _make_file_name(content)) as temporary:
            temporary.write_bytes(content)


def _make_file_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
