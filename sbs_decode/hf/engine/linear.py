"""Linear layers through oneDNN, which on a CPU is up to four times as fast as the default on few rows."""

from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)

# Below this many weights, oneDNN's cost per call outweighs its speed.
_MIN_WEIGHTS = 2**16
_TYPICAL_ROWS = 16
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)


class _Packed(NamedTuple):
    weight: Tensor
    fingerprint: Tensor


_packed: WeakKeyDictionary[nn.Module, _Packed] = WeakKeyDictionary()


def optimize(model: Module) -> Module:
    """Keep a second copy of the model's linear weights, laid out for fast decoding, and return the model.

    The model itself is unchanged, and can still be trained, saved and moved. Each search checks the
    copies against the weights and renews those that differ. Only float32 layers on an x86 CPU are
    copied; elsewhere this does nothing.
    """
    for module in model.modules():
        if FastLinear.suits(module):
            _pack(module)
    return model


class FastLinear(nn.Linear):
    """What a suitable `nn.Linear` becomes in an inference twin."""

    operands: tuple[Tensor, Tensor | None]

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return (
            type(module) is nn.Linear
            and type(module.weight) is nn.Parameter
            and module.weight.is_cpu
            and module.weight.dtype == torch.float32
            and module.weight.numel() >= _MIN_WEIGHTS
            and module.weight.is_contiguous()
            and _HAS_ONEDNN
            and bool(torch.backends.mkldnn.enabled)
            and not torch.is_autocast_enabled("cpu")
        )

    @classmethod
    def take_over(cls, twin: nn.Module, original: nn.Module, may_use_copy: bool) -> None:
        weight = _pack(original) if may_use_copy and original in _packed else original.weight
        twin.__class__ = cls
        vars(twin)["operands"] = weight, original.bias

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is not Tensor or input.dtype != torch.float32 or not input.numel():
            return super().forward(input)
        return _linear(input, *self.operands)


def _pack(module: nn.Module) -> Tensor:
    weight: Tensor = module.weight.detach()  # type: ignore[operator]
    fingerprint = _fingerprint(weight)
    packed = _packed.get(module)
    if packed is None or not torch.equal(packed.fingerprint, fingerprint):
        packed = _packed[module] = _Packed(
            torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), fingerprint
        )
    return packed.weight


def _fingerprint(weight: Tensor) -> Tensor:
    """The layer's output for one fixed, irregular input. torch's version counter misses writes to `.data`."""
    probe = torch.arange(weight.shape[1], dtype=weight.dtype, device=weight.device).sin_().add_(2)
    return _linear(probe[None], weight, None)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
