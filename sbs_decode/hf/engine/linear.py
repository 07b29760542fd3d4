"""Linear layers through oneDNN, which on a CPU is up to four times as fast as the default on few rows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import Conv1D

from sbs_decode.hf import compat
from sbs_decode.hf.engine.checksum import Checksums, weight_checksums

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
    checksum: bytes


_packed: WeakKeyDictionary[nn.Module, _Packed] = WeakKeyDictionary()


def pack_weights(model: nn.Module) -> None:
    """Keep a copy of each suitable layer's weight in oneDNN's own layout."""
    checksums = weight_checksums(model)
    for layers in _sharing_inputs(model.modules()):
        _pack(layers, checksums)


def fast_forwards(modules: Iterable[nn.Module], checksums: Checksums | None) -> dict[nn.Module, Any]:
    """A `forward` without gradient for each suitable layer. Given `checksums`, it may use packed weights."""
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for layers in _sharing_inputs(modules):
        may_change_input = len(layers) > 1 and any(map(compat.has_hooks, layers))
        if checksums is None or layers[0] not in _packed or may_change_input:
            forwards |= {layer: Product(_matrix(layer), [layer]).forward for layer in layers}
        elif len(layers) == 1:
            forwards[layers[0]] = Product(_pack(layers, checksums), layers).forward
        else:
            joined = Product(_pack(layers, checksums), layers)
            forwards |= {layer: Part(joined, index) for index, layer in enumerate(layers)}
    return forwards


class Product:
    """Multiplies by a weight that stacks those of `layers`."""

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
        and type(weight := module.weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype in _DTYPES
        and weight.numel() >= _MIN_WEIGHTS
        and weight.is_contiguous()
    )


def _matrix(layer: Any) -> Tensor:
    """`[outputs, inputs]`"""
    return layer.weight.data.T if type(layer) is Conv1D else layer.weight.data


def _sharing_inputs(modules: Iterable[nn.Module]) -> list[list[Any]]:
    """The suitable layers, with those that read the same input together."""
    if not _HAS_ONEDNN or not torch.backends.mkldnn.enabled or torch.is_autocast_enabled("cpu"):
        return []
    modules = list(modules)
    alone, joined = dict.fromkeys(filter(_suits, modules)), []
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
    first, checksum = layers[0], b"".join(checksums[layer.weight] for layer in layers)
    if first not in _packed or _packed[first].checksum != checksum:
        pack, _ = compat.onednn_linear()
        weight = torch.cat([*map(_matrix, layers)]) if len(layers) > 1 else _matrix(first).contiguous()
        _packed[first] = _Packed(pack(weight, _TYPICAL_ROWS), checksum)
    return _packed[first].weight
