"""Tracing of a network's forward pass into a torch.fx graph, where the graph is guaranteed to be equivalent."""

import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from sfda.acceleration.winograd import WinogradConv2d
from sfda.runtime.module_copy import copy_module

log = logging.getLogger(__name__)

_CAPTURE_HOOK_ID = -1  # torch numbers its hooks from 0
_NORM_WITH_ACTIVATION = ("timm.layers.norm_act", "BatchNormAct2d")


class TraceRoot(nn.Module):
    """A wrapper that goes through `network.__call__`, so that its hooks and default arguments apply."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Any:
        return self.network(inputs)


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


@contextmanager
def capture_inputs(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that collects the inputs of `layer`. The hook is constant, so compiled code remains valid."""
    inputs: list[Tensor] = []
    layer._forward_pre_hooks[_CAPTURE_HOOK_ID], vars(layer)["_captured_inputs"] = _capture_input, inputs
    try:
        yield inputs
    finally:
        del layer._forward_pre_hooks[_CAPTURE_HOOK_ID], vars(layer)["_captured_inputs"]


def _capture_input(layer: Any, args: tuple[Tensor, ...]) -> None:
    layer._captured_inputs.append(args[0])


def has_other_hooks(layer: nn.Module) -> bool:
    """Return True if `layer` has a hook other than the one that `capture_inputs` registers."""
    pre_hook_ids = layer._forward_pre_hooks.keys() - {_CAPTURE_HOOK_ID}
    return bool(pre_hook_ids or layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def is_fusable_batch_norm(layer: nn.Module) -> bool:
    cls = type(layer)
    is_known = cls in (nn.BatchNorm1d, nn.BatchNorm2d) or (cls.__module__, cls.__name__) == _NORM_WITH_ACTIVATION
    if not (is_known and isinstance(layer, _BatchNorm)) or has_hooks(layer):
        return False
    return layer.weight is not None and layer.bias is not None and layer.track_running_stats and bool(layer.momentum)


def apply_batch_norm(x: Tensor, layer: _BatchNorm) -> Tensor:
    """Apply `layer` without any built-in activation. This is the graph node of a fusable BatchNorm."""
    return _BatchNorm.forward(layer, x)


def trace_network(network: nn.Module) -> fx.Graph | None:
    """Return the graph of `TraceRoot(network)` in its layers' current training modes, or None if tracing fails."""
    root = TraceRoot(copy_module(network, share_weights=True))  # a forward pass may leave proxies on its layers
    snapshot = {layer: dict(vars(layer)) for layer in root.modules()}
    try:
        with torch.enable_grad(), torch.random.fork_rng([]):
            graph = _Tracer().trace(root)
        if any(value is not snapshot[layer].get(name) for layer in snapshot for name, value in vars(layer).items()):
            raise fx.proxy.TraceError("its forward pass creates tensor constants or modifies module attributes")
    except Exception as error:  # tracing fails in many ways, and the unfused network gives the same result
        log.debug("The network runs unfused, because it cannot be traced: %s", error)
        return None
    return graph


def find_residual(norm: fx.Node) -> fx.Node | None:
    """Return the node added to the output of `norm`. Fusion defers `norm`, so its input must have no other user."""
    if len(norm.users) != 1 or len(norm.all_input_nodes[0].users) != 1:
        return None
    (add,) = norm.users
    is_add = add.target in (operator.add, torch.add) or (add.target is operator.iadd and add.args[0] is norm)
    operands = [operand for operand in add.all_input_nodes if operand is not norm]
    return operands[0] if is_add and len(operands) == 1 and not add.kwargs else None


def get_layer(root: nn.Module, node: fx.Node) -> nn.Module | None:
    """Return the layer that `node` calls, unless it has hooks, which a replacement of the call would skip."""
    layer = root.get_submodule(str(node.target)) if node.op == "call_module" and len(node.args) == 1 else None
    return None if layer is None or has_hooks(layer) else layer


def is_relu(root: nn.Module, node: fx.Node) -> bool:
    is_function = node.op != "call_module" and node.target in (F.relu, F.relu_, torch.relu, "relu", "relu_")
    return is_function or type(get_layer(root, node)) is nn.ReLU


def match_max_pool(root: nn.Module, node: fx.Node) -> tuple[int, int, int] | None:
    """Return the window, stride and padding if `node` is a max pooling that the kernels support."""
    layer = get_layer(root, node)
    if type(layer) is not nn.MaxPool2d or (layer.dilation, layer.ceil_mode, layer.return_indices) != (1, False, False):
        return None
    match layer.kernel_size, layer.stride, layer.padding:
        case int(window), int(stride), int(padding) if window <= 5:
            return window, stride, padding
    return None


def _get_global_modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")


def _make_in_place_method(operation: Callable[[Any, Any], Any]) -> Callable[..., fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", operation, (self, other), {})


class _Proxy(fx.Proxy):
    """Record `x += y` as in-place. torch.fx would record `x + y`, which hides the mutation from other users of x."""

    __iadd__, __isub__, __imul__, __itruediv__ = map(
        _make_in_place_method, (operator.iadd, operator.isub, operator.imul, operator.itruediv)
    )


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self.initial_modes = _get_global_modes()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if _get_global_modes() != self.initial_modes:
            raise fx.proxy.TraceError("it toggles gradient mode or autocast, which a graph does not record")
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_leaf = super().is_leaf_module(m, module_qualified_name) and type(m) is not nn.Identity
        return is_leaf or has_hooks(m) or isinstance(m, _BatchNorm | WinogradConv2d)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_fusable_batch_norm(m):
            return super().call_module(m, forward, args, kwargs)
        layer = self.create_proxy("get_attr", self.path_of_module(m), (), {})
        y = self.create_proxy("call_function", apply_batch_norm, (*args, *kwargs.values(), layer), {})
        for child in m.children():  # timm's dropout and activation
            y = child(y)
        return y
