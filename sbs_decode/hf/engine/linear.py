"""Linear layers through oneDNN, which on a CPU is up to four times as fast as the default on few rows."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Conv1D

from sbs_decode.hf import compat
from sbs_decode.hf.engine.checksum import Checksum, Checksums, weight_checksums

# Below this many weights, oneDNN's cost per call outweighs its speed.
_MIN_WEIGHTS = 2**16
_TYPICAL_ROWS = 16
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)
_DTYPES = (
    (torch.float32, torch.bfloat16) if _HAS_ONEDNN and compat.has_onednn_bfloat16() else (torch.float32,)
)
# Siblings that read the same input, and so can be one product. Cross-attention, which is not causal, differs.
_SELF_ATTENTION = ("q_proj", "k_proj", "v_proj")
_GATED = (("gate_proj", "up_proj"), ("wi_0", "wi_1"))
_split_contiguous: Any = torch.split_with_sizes_copy  # its type stub has it return None


class _Packed(NamedTuple):
    weight: Tensor
    checksums: list[Checksum]


_packed: weakref.WeakKeyDictionary[nn.Module, _Packed] = weakref.WeakKeyDictionary()


def pack_weights(model: nn.Module) -> None:
    """Keep a copy of each suitable layer's weight in oneDNN's own layout."""
    checksums = weight_checksums(model)
    for layers in _packable(model.modules()):
        _pack(layers, checksums)


def drop_packed_weights(model: nn.Module) -> None:
    for module in model.modules():
        _packed.pop(module, None)


def fast_forwards(clones: dict[nn.Module, nn.Module], checksums: Checksums) -> dict[nn.Module, Any]:
    """A `forward` without gradient for the clone of each suitable layer."""
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {
        clones[layer]: partial(_unpacked, compat.onednn_linear()[1], weakref.proxy(clones[layer]))
        for layer in filter(_suits, clones)
    }
    for layers in _packable(clones):
        if layers[0] in _packed:
            product = Product(_pack(layers, checksums), layers)
            parts = [Part(product, index) for index in range(len(layers))]
            own: list[Any] = parts if len(layers) > 1 else [product.forward]
            forwards.update(zip(map(clones.__getitem__, layers), own, strict=True))
    return forwards


def kind_of_products(forwards: list[Any]) -> str | None:
    if any(isinstance(getattr(each, "__self__", None), Product) for each in forwards):
        return "oneDNN, with packed weights"
    return "oneDNN" if any(getattr(each, "func", None) is _unpacked for each in forwards) else None


def _unpacked(multiply: Any, layer: Any, input: Tensor) -> Tensor:
    """It reads the weight at each call, since an adapter may put another in its place for one pass."""
    weight = _matrix(layer)
    if type(input) is not Tensor or input.dtype != weight.dtype or not input.numel():
        return layer.__class__.forward(layer, input)
    return multiply(input, weight, layer.bias, "none", [], "")


class Product:
    """Multiplies by a packed weight that stacks those of `layers`."""

    def __init__(self, weight: Tensor, layers: list[Any]) -> None:
        self.weight, self._layers, self._multiply = weight, layers, compat.onednn_linear()[1]
        self._dtype, self._sizes = weight.dtype, [len(_matrix(layer)) for layer in layers]
        self._bias = layers[0].bias
        if len(layers) > 1 and any(layer.bias is not None for layer in layers):
            zeros = layers[0].weight.new_zeros(sum(self._sizes)).split(self._sizes)
            pairs = zip(layers, zeros, strict=True)
            self._bias = torch.cat([none if layer.bias is None else layer.bias.data for layer, none in pairs])
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is not Tensor or input.dtype != self._dtype or not input.numel():
            return torch.cat([layer.forward(input) for layer in self._layers], -1)
        return self._multiply(input, self.weight, self._bias, "none", [], "")

    def forward_of(self, index: int, input: Tensor) -> Tensor:
        """The first layer to be given an input computes the outputs of all."""
        if input is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(_split_contiguous(self.forward(input), self._sizes, -1)))
        output = self._outputs.pop(index)
        self._input = input if self._outputs else None
        return output


class Part(NamedTuple):
    """The `forward` of one of several joined layers."""

    product: Product
    place: int

    def __call__(self, input: Tensor) -> Tensor:
        return self.product.forward_of(self.place, input)


def _suits(module: Any) -> bool:
    return (
        type(module) in (nn.Linear, Conv1D)
        and _HAS_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and type(weight := module.weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype in _DTYPES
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
        for names in (_SELF_ATTENTION, *_GATED) if vars(module).get("is_causal") else _GATED:
            layers: list[Any] = [children.get(name) for name in names] if names[0] in children else []
            is_free = len(alone.keys() & layers) == len(names)
            if is_free and len({(each.shape[1], each.dtype) for each in map(_matrix, layers)}) == 1:
                joined.append(layers)
                for layer in layers:
                    del alone[layer]
    return [*joined, *([layer] for layer in alone)]


def _pack(layers: list[Any], checksums: Checksums) -> Tensor:
    first, own = layers[0], [checksums[layer.weight] for layer in layers]
    if first not in _packed or _packed[first].checksums != own:
        pack, _ = compat.onednn_linear()
        weight = torch.cat([_matrix(layer).detach() for layer in layers])
        _packed[first] = _Packed(pack(weight, _TYPICAL_ROWS), own)
    return _packed[first].weight
