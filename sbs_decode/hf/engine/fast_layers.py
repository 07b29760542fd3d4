"""Cheaper equivalents of a clone's small modules. On a CPU, a step's small operations cost a third of it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sbs_decode.hf import compat
from sbs_decode.hf.engine.checksum import Checksums
from sbs_decode.hf.engine.fused_layer import FusedLayer
from sbs_decode.hf.engine.linear import fast_forwards, kind_of_products
from sbs_decode.hf.quirks import is_llama_layer


def use_fast_layers(clones: dict[nn.Module, nn.Module], checksums: Checksums) -> None:
    for clone, forward in fast_forwards(clones, checksums).items():
        vars(clone)["forward"] = forward
    if not all(weight.is_cpu for weight in checksums):
        return
    for module, clone in clones.items():
        vars(clone).update(compat.children(clone))  # torch finds them only after the usual lookup has failed
        kind: Any = type(module)
        if kind is nn.Dropout:
            clone.__class__ = nn.Identity
        elif compat.is_rms_norm(kind) and module.weight in checksums:
            vars(clone)["forward"] = _rms_norm(module)
    for clone in clones.values():
        if is_llama_layer(clone) and FusedLayer.suits(clone):
            vars(clone)["forward"] = FusedLayer(clone)


def layers_of(model: nn.Module) -> str:
    """Which of the layers in a borrowed model are not its own."""
    forwards = [vars(module).get("forward") for module in model.modules()]
    if any(isinstance(forward, FusedLayer) for forward in forwards):
        return "fused, with packed weights"
    return kind_of_products(forwards) or "the model's own"


def _rms_norm(module: Any) -> Any:
    """w·x / √(mean x² + ε) is √d·w·x / hypot(‖x‖, √(d·ε)), which takes half as many operations."""
    weight, stock = module.weight.detach(), module.forward
    scale = weight.float() * math.sqrt(weight.shape[-1])
    floor = scale.new_tensor(math.sqrt(weight.shape[-1] * module.variance_epsilon))

    def forward(hidden_states: Tensor) -> Tensor:
        dtype = hidden_states.dtype
        if dtype != weight.dtype or dtype == torch.float64 or hidden_states.shape[-1] != scale.shape[-1]:
            return stock(hidden_states)
        norms = torch.linalg.vector_norm(hidden_states, 2, -1, True, dtype=torch.float32)
        return (hidden_states / norms.hypot_(floor)).mul_(scale).to(dtype)

    return forward
