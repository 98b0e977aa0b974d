"""The three files of SHOT's official code: feature extractor (F), bottleneck (B) and classifier (C)."""

import re
from pathlib import Path

from sfda.models.io.checkpoints import StateDict, normalise_keys, read_checkpoint
from sfda.runtime.errors import InputError

# For each file, SHOT's key prefixes and the corresponding prefixes in a `BottleneckNetwork`.
_KEY_PREFIXES = {
    "F": {"": "backbone."},
    "B": {"bottleneck.": "neck.0.", "bn.": "neck.1."},
    "C": {"fc.weight_g": "head.length", "fc.weight_v": "head.weight", "fc.bias": "head.bias"},
}
TARGET_FILE_NAMES = {part: f"target_{part}.pt" for part in _KEY_PREFIXES}


def find_files(path: Path) -> dict[str, Path] | None:
    """Return the three files by part, or None. `path` is their directory or any one of them."""
    first_file = path / "source_F.pt" if path.is_dir() else path
    match = re.fullmatch(r"(source|target)_[FBC](.*\.pth?)", first_file.name)
    if not (match and first_file.exists()):
        return None
    files = {part: first_file.with_name(f"{match[1]}_{part}{match[2]}") for part in _KEY_PREFIXES}
    if missing := [file.name for file in files.values() if not file.is_file()]:
        raise InputError(f"A SHOT model has three files, but {first_file.parent} is missing {' and '.join(missing)}.")
    return files


def read_state_dict(files: dict[str, Path]) -> StateDict:
    """Merge `files` into the state dict of a `BottleneckNetwork`."""
    state = {}
    for part, file in files.items():
        content = read_checkpoint(file)
        if not isinstance(content, dict):
            raise InputError(f"{file} is not a state dict.")
        for name, tensor in normalise_keys(content).items():
            prefix = next((prefix for prefix in _KEY_PREFIXES[part] if name.startswith(prefix)), None)
            state[name if prefix is None else _KEY_PREFIXES[part][prefix] + name.removeprefix(prefix)] = tensor
    if "fc.weight" in state or state.get("neck.1.num_batches_tracked") == 0:
        raise InputError(
            f"{files['C'].parent} contains a SHOT model trained without the default --classifier bn and --layer wn. "
            "Pass it in Python, as nn.Sequential(netF, netB, netC)."
        )
    return state


def split_state_dict(state: StateDict) -> dict[str, StateDict]:
    """Split the state dict of a `BottleneckNetwork` into SHOT's three, by file name."""
    return {
        TARGET_FILE_NAMES[part]: {
            shot_prefix + name.removeprefix(sfda_prefix): tensor
            for shot_prefix, sfda_prefix in prefixes.items()
            for name, tensor in state.items()
            if name.startswith(sfda_prefix)
        }
        for part, prefixes in _KEY_PREFIXES.items()
    }
