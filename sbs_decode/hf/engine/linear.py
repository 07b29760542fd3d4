"""Which linear layers take the faster products of a CPU, and the packed copies of their weights."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Conv1D

from sbs_decode.hf import compat
from sbs_decode.hf.engine.checksum import Checksum, Checksums, weight_checksums
from sbs_decode.hf.engine.products import DTYPES, IS_X86, Packed, packed, product

# Below this many weights, oneDNN's cost per call outweighs its speed.
_MIN_WEIGHTS = 2**16
# Siblings that read the same input, and so can be one product. Cross-attention, which is not causal, differs.
_SELF_ATTENTION = (("q_proj", "k_proj", "v_proj"), ("q", "k", "v"))
_GATED = (("gate_proj", "up_proj"), ("wi_0", "wi_1"))
_split_contiguous: Any = torch.split_with_sizes_copy  # its type stub has it return None


_packed: weakref.WeakKeyDictionary[nn.Module, tuple[Packed, list[Checksum]]] = weakref.WeakKeyDictionary()


def pack_weights(model: nn.Module, for_few_rows: bool = True) -> None:
    """Keep a copy of each suitable layer's weight in the layout that is fastest to multiply by."""
    checksums = weight_checksums(model)
    for layers in _packable(model.modules()):
        _pack(layers, checksums, for_few_rows)


def drop_packed_weights(model: nn.Module) -> None:
    for module in model.modules():
        _packed.pop(module, None)


def fast_forwards(clones: dict[nn.Module, nn.Module], checksums: Checksums) -> dict[nn.Module, Any]:
    """A `forward` without gradient for the clone of each suitable layer."""
    forwards: dict[nn.Module, Any] = {
        clones[layer]: partial(_unpacked, weakref.proxy(clones[layer])) for layer in filter(_suits, clones)
    }
    for layers in _packable(clones):
        if layers[0] in _packed:
            joined = Product(_pack(layers, checksums), layers)
            forwards.update({clones[layer]: Part(joined, place) for place, layer in enumerate(layers)})
    return forwards


def kind_of_products(forwards: list[Any]) -> str | None:
    if any(isinstance(each, Part) for each in forwards):
        return "with packed weights"
    return "oneDNN" if any(getattr(each, "func", None) is _unpacked for each in forwards) else None


def _unpacked(layer: Any, input: Tensor) -> Tensor:
    """It reads the weight at each call, since an adapter may put another in its place for one pass."""
    weight = _matrix(layer)
    if type(input) is not Tensor or input.dtype != weight.dtype or not input.numel():
        return layer.__class__.forward(layer, input)
    return product(input, weight, layer.bias)


class Product:
    """Multiplies by a packed weight that stacks those of `layers`."""

    def __init__(self, weight: Packed, layers: list[Any]) -> None:
        self.weight, self.layers = weight, layers
        self._dtype, self._sizes = layers[0].weight.dtype, [len(_matrix(layer)) for layer in layers]
        bias = layers[0].bias
        if len(layers) > 1 and any(layer.bias is not None for layer in layers):
            zeros = layers[0].weight.new_zeros(sum(self._sizes)).split(self._sizes)
            pairs = zip(layers, zeros, strict=True)
            bias = torch.cat([none if layer.bias is None else layer.bias.data for layer, none in pairs])
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}
        # A method stored here would make a cycle, which keeps a replaced weight until the collector runs.
        self.multiply = weight.multiply if bias is None else lambda input: weight.multiply(input).add_(bias)
        """It takes and gives the dtype of the packed weight."""

    def forward_of(self, index: int, input: Tensor) -> Tensor:
        """The first layer to be given an input computes the outputs of all."""
        if type(input) is not Tensor or input.dtype != self._dtype or input.ndim < 2 or not input.numel():
            return self.layers[index].forward(input)
        if len(self.layers) == 1:
            return self._forward(input)
        if input is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(_split_contiguous(self._forward(input), self._sizes, -1)))
        output = self._outputs.pop(index)
        self._input = input if self._outputs else None
        return output

    def _forward(self, input: Tensor) -> Tensor:
        if self._dtype == self.weight.dtype:
            return self.multiply(input)
        return self.multiply(input.to(self.weight.dtype)).to(self._dtype)


class Part(NamedTuple):
    """The `forward` of a layer with a packed weight, which it may share with others."""

    product: Product
    place: int

    def __call__(self, input: Tensor) -> Tensor:
        return self.product.forward_of(self.place, input)


def _suits(module: Any) -> bool:
    return (
        type(module) in (nn.Linear, Conv1D)
        and IS_X86
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and type(weight := module.weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype in DTYPES
        and weight.numel() >= _MIN_WEIGHTS
        and weight.is_contiguous()
    )


def _matrix(layer: Any) -> Tensor:
    """`[outputs, inputs]`"""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _packable(modules: Iterable[nn.Module]) -> list[list[Any]]:
    """The layers whose weights can be copied, with those that read the same input together.

    A wrapper from another library, such as an adapter, may change its layers' weights during a pass.
    """
    modules = list(modules)
    wrappers = (each for each in modules if not type(each).__module__.startswith(("torch.", "transformers.")))
    wrapped = {weight for each in wrappers for layer in each.children() for weight in layer.parameters(False)}
    alone = dict.fromkeys(each for each in modules if _suits(each) and each.weight not in wrapped)
    joined = []
    for module in modules:
        children = compat.children(module)
        for names in (*_SELF_ATTENTION, *_GATED) if vars(module).get("is_causal") else _GATED:
            layers: list[Any] = [children.get(name) for name in names] if names[0] in children else []
            is_free = len(alone.keys() & layers) == len(names)
            if is_free and len({(each.shape[1], each.dtype) for each in map(_matrix, layers)}) == 1:
                joined.append(layers)
                for layer in layers:
                    del alone[layer]
    return [*joined, *([layer] for layer in alone)]


def _pack(layers: list[Any], checksums: Checksums, for_few_rows: bool = True) -> Packed:
    first, own = layers[0], [checksums[layer.weight] for layer in layers]
    if first not in _packed or _packed[first][1] != own:
        _packed[first] = packed(torch.cat([_matrix(layer).detach() for layer in layers]), for_few_rows), own
    return _packed[first][0]
