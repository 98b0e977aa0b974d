"""Graph rewrites for GPU inference of transformers and other networks with LayerNorm.

Each LayerNorm is fused with the layer scale and residual add before it, and each linear layer with the GELU after it.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from sfda.acceleration import tracing
from sfda.kernels.layer_norm import LayerNormState, layer_norm


def fuse_transformer_layers(root: nn.Module, graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_module"):
        if type(tracing.get_layer(root, node)) is nn.Linear and len(node.users) == 1:
            _fuse_gelu(root, node)
    for node in graph.find_nodes(op="call_function", target=operator.add):
        _fuse_layer_scale(node)
    for node in list(graph.nodes):
        if arguments := _match_layer_norm(root, node):
            _fuse_layer_norm(node, arguments)


def _fuse_gelu(root: nn.Module, linear: fx.Node) -> None:
    """Replace `linear` and its only user with one call, if that user is a GELU."""
    graph, (user,) = linear.graph, linear.users
    layer = tracing.get_layer(root, user)
    if type(layer) is nn.GELU or user.target is F.gelu:
        approximate: Any = layer.approximate if layer else user.kwargs.get("approximate", "none")
        with graph.inserting_before(linear):
            weights = [graph.create_node("get_attr", f"{linear.target}.{name}") for name in ("weight", "bias")]
            user.replace_all_uses_with(graph.call_function(_apply_linear_gelu, (*linear.args, *weights, approximate)))
        graph.erase_node(user)
        graph.erase_node(linear)


def _fuse_layer_scale(add: fx.Node) -> None:
    """Merge a product into `add` if it directly precedes it, so that no operation can modify its factors."""
    product, residual = add.prev, add.args[1]
    is_product = product.target in (operator.mul, "mul") and len(product.args) == 2
    if is_product and add.args[0] is product and residual is not product and len(product.users) == 1:
        add.target, add.args = _add_scaled, (*product.args, residual)
        add.graph.erase_node(product)


def _add_scaled(y: Any, scale: Any, residual: Any) -> Any:
    """Return `y * scale + residual`. Feature maps keep their dtype, which an fp32 `scale` would promote."""
    are_feature_maps = all(isinstance(operand, Tensor) and operand.dim() == 4 for operand in (y, scale, residual))
    if are_feature_maps and y.dtype == residual.dtype and y.is_floating_point() and scale.numel() == y.shape[1]:
        return torch.addcmul(residual, y, scale.to(y.dtype))
    return y * scale + residual


def _get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled(tensor.device.type) else tensor.dtype


def _apply_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None, approximate: str) -> Tensor:
    """Fuse only in bf16: cuBLAS has only the tanh approximation of GELU, whose error is up to 0.0005."""
    if bias is None or _get_autocast_dtype(x) != torch.bfloat16:
        return F.gelu(F.linear(x, weight, bias), approximate=approximate)
    rows = x.bfloat16().reshape(-1, x.shape[-1])
    return torch._addmm_activation(bias.bfloat16(), rows, weight.bfloat16().T, use_gelu=True).view(*x.shape[:-1], -1)


def _match_layer_norm(root: nn.Module, node: fx.Node) -> tuple[Any, ...] | None:
    """Return the input, weight, bias and eps if `node` is an affine LayerNorm along the last axis."""
    layer = tracing.get_layer(root, node)
    if type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1 and layer.bias is not None:
        with node.graph.inserting_before(node):
            weights = [node.graph.create_node("get_attr", f"{node.target}.{name}") for name in ("weight", "bias")]
        return node.args[0], *weights, layer.eps
    if node.target is F.layer_norm:  # traced with all but its first two arguments as keywords
        (x, shape), weight, bias = node.args, node.kwargs["weight"], node.kwargs["bias"]
        if isinstance(shape, tuple) and len(shape) == 1 and weight and bias:
            return x, weight, bias, node.kwargs["eps"]
    return None


def _fuse_layer_norm(node: fx.Node, arguments: tuple[Any, ...]) -> None:
    graph, (total, *norm) = node.graph, arguments
    previous = node.prev
    while previous.op == "get_attr":
        previous = previous.prev
    # Fuse only a directly preceding sum, so that no operation in between can read it or modify its terms.
    is_sum = previous is total and total.target in (operator.add, _add_scaled)
    with graph.inserting_before(node):
        outputs = graph.call_function(_apply_layer_norm, (*norm, *(total.args if is_sum else [total])))
        new_total, y = (graph.call_function(operator.getitem, (outputs, index)) for index in (0, 1))
    node.replace_all_uses_with(y)
    graph.erase_node(node)
    if is_sum:
        total.replace_all_uses_with(new_total)
        graph.erase_node(total)


def _apply_layer_norm(weight: Tensor, bias: Tensor, eps: float, x: Any, *terms: Any) -> tuple[Tensor, Tensor]:
    """Return a sum and its LayerNorm: x, x + residual or x * scale + residual, for zero, one or two `terms`."""
    scale, residual = terms[:-1], terms[-1] if terms else None
    are_tensors = all(isinstance(operand, Tensor) for operand in (x, *terms))
    if terms and not (are_tensors and x.shape == terms[-1].shape and (not scale or scale[0].shape == weight.shape)):
        return _apply_layer_norm(weight, bias, eps, (x * scale[0] if scale else x) + residual)
    return layer_norm(x, LayerNormState(weight, bias, eps), _get_autocast_dtype(x), residual, *scale)
