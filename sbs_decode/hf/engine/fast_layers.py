"""Cheaper equivalents of a clone's small modules. On a CPU, a step's small operations cost a third of it."""

from typing import Any

from torch import nn

from sbs_decode.hf import compat
from sbs_decode.hf.engine.checksum import Checksums
from sbs_decode.hf.engine.fused_layer import FusedLayer, fuse_layers
from sbs_decode.hf.engine.linear import fast_forwards, kind_of_products
from sbs_decode.hf.engine.norm import RmsNorm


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
            vars(clone)["forward"] = RmsNorm(module).forward
    fuse_layers([*clones.values()])


def layers_of(model: nn.Module) -> str:
    """Which of the layers in a borrowed model are not its own."""
    forwards = [vars(module).get("forward") for module in model.modules()]
    if any(isinstance(forward, FusedLayer) for forward in forwards):
        return "fused, with packed weights"
    return kind_of_products(forwards) or "the model's own"
