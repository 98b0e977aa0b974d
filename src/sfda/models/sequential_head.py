"""Rebuilding a user's `nn.Sequential` head. A state dict gives its layer sizes, but omits parameterless layers."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import nn

from sfda.models.io.checkpoints import StateDict
from sfda.runtime.errors import InputError

log = logging.getLogger(__name__)

HEAD_SEPARATOR = "+"  # between an architecture and its head's layers, as in resnet18+linear,relu,linear
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Mish, nn.Hardswish, nn.Tanh, nn.Sigmoid)
PARAMETERLESS_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "dropout": partial(nn.Dropout, 0),  # the rate does not affect predictions
    **{layer.__name__.lower(): layer for layer in (*_ACTIVATIONS, nn.Flatten, nn.Identity)},
}
LAYER_TYPES = ("linear", "batchnorm1d", "layernorm", *PARAMETERLESS_LAYERS)


def replace_head(network: nn.Module, head_path: str, state: StateDict, arch: str) -> str | None:
    """Replace the head at `head_path` with the one in `state`, and return `arch` with the head's layers appended.

    Return None if the other layers in `state` do not match `network`, or `state` has no such head.
    """
    expected, parts = network.state_dict(), head_path.split(".")
    base, _, layer_spec = arch.partition(HEAD_SEPARATOR)
    for path in (".".join(parts[:length]) for length in range(len(parts), 0, -1)):
        actual_shapes, expected_shapes = (
            {key: tensor.shape for key, tensor in tensors.items() if not key.startswith(f"{path}.") and tensor.dim()}
            for tensors in (state, expected)
        )
        if actual_shapes != expected_shapes:
            continue
        if (weight := state.get(f"{path}.weight")) is not None and weight.dim() == 2:
            network.set_submodule(path, nn.Linear(weight.shape[1], len(weight), f"{path}.bias" in state))
            return f"{base}{HEAD_SEPARATOR}linear"
        if layers := _build_parametric_layers(state, path):
            entries = _parse_layer_spec(layer_spec) if layer_spec else _infer_layer_spec(layers, path, base)
            ordered = _merge_layers(layers, entries, path)
            network.set_submodule(path, nn.Sequential(OrderedDict(ordered)))
            return base + HEAD_SEPARATOR + ",".join(_format_entry(name, layer) for name, layer in ordered.items())
    return None


def _build_parametric_layers(state: StateDict, path: str) -> dict[str, nn.Module]:
    """Build the layers under `path` in `state`, by name and in order. Return {} if any has an unknown type."""
    layers: dict[str, nn.Module] = {}
    for key in (key.removeprefix(f"{path}.") for key in state if key.startswith(f"{path}.")):
        name, *rest = key.split(".")
        weight, has_bias = state.get(f"{path}.{name}.weight"), f"{path}.{name}.bias" in state
        if len(rest) != 1 or weight is None or weight.dim() not in (1, 2):
            return {}
        if weight.dim() == 2:
            layers[name] = nn.Linear(weight.shape[1], len(weight), has_bias)
        else:
            layers[name] = (nn.BatchNorm1d if f"{path}.{name}.running_mean" in state else nn.LayerNorm)(len(weight))
    return dict(sorted(layers.items(), key=lambda item: int(item[0]))) if all(map(str.isdecimal, layers)) else layers


def _parse_layer_spec(layer_spec: str) -> list[str]:
    entries = [entry.strip() for entry in layer_spec.split(",")]
    while entries and _parse_layer_type(entries[-1]) in ("softmax", "logsoftmax", "sigmoid"):  # sfda needs logits
        entries.pop()
    if unknown := [entry for entry in entries if _parse_layer_type(entry) not in LAYER_TYPES]:
        raise InputError(f"Unknown head layer {unknown[0]!r}. Choose from: {', '.join(LAYER_TYPES)}.")
    return entries


def _parse_layer_type(entry: str) -> str:
    """Return the layer type of `entry`. A named layer is written as `fc1=linear`."""
    return entry.rpartition("=")[2].lower().replace("_", "").removeprefix("nn.")


def _format_entry(name: str, layer: nn.Module) -> str:
    layer_type = type(layer).__name__.lower()
    return layer_type if name.isdecimal() else f"{name}={layer_type}"


def _infer_layer_spec(layers: dict[str, nn.Module], path: str, base: str) -> list[str]:
    entries: list[str] = []
    for name, layer in layers.items():
        gap = int(name) - len(entries) if name.isdecimal() else int(bool(entries))
        entries += ["?"] * gap + [_format_entry(name, layer)]
    if entries[0] == "?" and "?" not in entries[1:]:
        log.info("%s.0 has no weights, and is assumed to be dropout. If not, pass --arch NAME+LAYER,LAYER.", path)
        entries[0] = "dropout"
    if "?" in entries:
        arch = f"{base.rpartition(':')[2]}{HEAD_SEPARATOR}{','.join(entries)}"
        raise InputError(
            f"The head {path} was replaced, and the state dict omits its parameterless layers. Replace each ? in\n"
            f"  --arch {arch}\nwith: {', '.join(PARAMETERLESS_LAYERS)}."
        )
    return entries


def _merge_layers(layers: dict[str, nn.Module], entries: list[str], path: str) -> dict[str, nn.Module]:
    remaining, ordered = dict(layers), {}
    for index, entry in enumerate(entries):
        if _parse_layer_type(entry) in PARAMETERLESS_LAYERS:
            ordered[str(index)] = PARAMETERLESS_LAYERS[_parse_layer_type(entry)]()
            continue
        name = entry.rpartition("=")[0] or next((name for name in remaining if not name.isdecimal()), str(index))
        if type(remaining.get(name)).__name__.lower() == _parse_layer_type(entry):
            ordered[name] = remaining.pop(name)
    if remaining or len(ordered) < len(entries):
        spec = ",".join(entries)
        actual = ", ".join(f"{path}.{name} ({type(layer).__name__})" for name, layer in layers.items())
        raise InputError(f"The head does not match {spec}: it has {actual}. List every layer, including dropout.")
    return ordered
