"""Linear layers through oneDNN, which on a CPU is up to four times as fast as the default on few rows."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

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


class _Packed(NamedTuple):
    weight: Tensor
    checksum: bytes


_packed: WeakKeyDictionary[nn.Module, _Packed] = WeakKeyDictionary()


def pack_weights(model: nn.Module) -> None:
    """Keep a copy of each suitable layer's weight in oneDNN's own layout."""
    checksums = weight_checksums(model)
    for module in model.modules():
        if FastLinear.suits(module):
            _pack(module, checksums)


def use_fast_layers(clones: dict[nn.Module, nn.Module], checksums: Checksums) -> None:
    """Turn the suitable layers of a weight-sharing clone into `FastLinear`."""
    # PEFT can take a merged adapter out of the weights in the middle of a forward pass.
    has_fixed_weights = not any(vars(module).get("merged_adapters") for module in clones)
    for module, clone in clones.items():
        if FastLinear.suits(module):
            weight = _pack(module, checksums) if has_fixed_weights and module in _packed else module.weight
            clone.__class__ = FastLinear
            vars(clone).update(operands=(weight, module.bias), multiply=compat.onednn_linear()[1])


class FastLinear(nn.Linear):
    """What a suitable `nn.Linear` becomes in a clone."""

    operands: tuple[Tensor, Tensor | None]
    multiply: Callable[..., Tensor]

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return (
            type(module) is nn.Linear
            and type(module.weight) is nn.Parameter
            and module.weight.is_cpu
            and module.weight.dtype in _DTYPES
            and module.weight.numel() >= _MIN_WEIGHTS
            and module.weight.is_contiguous()
            and _HAS_ONEDNN
            and bool(torch.backends.mkldnn.enabled)
            and not torch.is_autocast_enabled("cpu")
        )

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is not Tensor or input.dtype != self.operands[0].dtype or not input.numel():
            return super().forward(input)
        return self.multiply(input, *self.operands, "none", [], "")


def _pack(module: Any, checksums: Checksums) -> Tensor:
    checksum = checksums[module.weight]
    if module not in _packed or _packed[module].checksum != checksum:
        pack, _ = compat.onednn_linear()
        _packed[module] = _Packed(pack(module.weight.detach(), _TYPICAL_ROWS), checksum)
    return _packed[module].weight
