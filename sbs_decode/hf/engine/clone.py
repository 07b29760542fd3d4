"""Borrow the caller's model for decoding, and leave it as it was found."""

import copy
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from sbs_decode.hf import compat
from sbs_decode.hf.engine.checksum import Checksums
from sbs_decode.hf.engine.fast_layers import use_fast_layers
from sbs_decode.hf.engine.optimizing import pass_on_graph_buffers
from sbs_decode.hf.quirks import quirks

_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@contextmanager
def borrowed(model: Any, checksums: Checksums | None = None, in_place: bool = False) -> Iterator[Any]:
    """The model with dropout off. Given the `checksums` of its weights, it is faster but has no gradient.

    It is a weight-sharing clone where possible. Whatever a forward pass stores on a module then lands on
    the clone, so threads can share a model. Otherwise it is the model itself, for one thread at a time.
    """
    modules = list(model.modules())
    with ExitStack() as undo:
        if not in_place and quirks(model).can_clone and not any(map(_is_wrapped, modules)):
            model = _clone(modules, checksums)
        else:
            undo.enter_context(_locks.setdefault(model, threading.RLock()))
            for module in (module for module in modules if module.training):
                undo.callback(setattr, module, "training", True)
                module.training = False
        for module in filter(has_dynamic_rope, model.modules()):
            undo.enter_context(module.register_forward_pre_hook(_forget_longer_passes, with_kwargs=True))
        yield model


def has_dynamic_rope(module: nn.Module) -> bool:
    return "dynamic" in str(vars(module).get("rope_type"))


def changes_frequencies(module: nn.Module) -> bool:
    return has_dynamic_rope(module) or "longrope" in str(vars(module).get("rope_type"))


def _forget_longer_passes(rotary: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Dynamic frequencies stay at those of the longest pass so far, until a short one resets them."""

    def at_start(value: Any) -> Any:
        return torch.zeros_like(value) if torch.is_tensor(value) and not value.is_floating_point() else value

    rotary.forward(*map(at_start, args), **{name: at_start(value) for name, value in kwargs.items()})


def _is_wrapped(module: nn.Module) -> bool:
    """Whether a wrapper, such as accelerate's or a compiler's, would call the original from a clone."""
    return compat.is_compiled(module) or "forward" in vars(module) or "generate" in vars(module)


def _clone(modules: list[nn.Module], checksums: Checksums | None) -> nn.Module:
    clones = compat.shallow_copies(modules)
    configs: dict[int, PreTrainedConfig] = {}

    for module, clone in clones.items():
        state = vars(clone)
        state["training"] = False
        if isinstance(state.get("config"), PreTrainedConfig):
            state["config"] = _own_copy(state["config"], configs)
        if "generation_config" in state:
            state["generation_config"] = copy.copy(state["generation_config"])
        if changes_frequencies(module):  # LongRoPE overwrites them in place
            for name, buffer in module.named_buffers(recurse=False):
                setattr(clone, name, buffer.clone())
    _prefer_sdpa(modules, [*configs.values()])
    if checksums is not None:
        use_fast_layers(clones, checksums)
        pass_on_graph_buffers(clones)
    return clones[modules[0]]


def _own_copy(config: PreTrainedConfig, copies: dict[int, PreTrainedConfig]) -> PreTrainedConfig:
    if id(config) not in copies:
        state = vars(copies.setdefault(id(config), copy.copy(config)))
        state.update(
            {
                name: _own_copy(part, copies)
                for name, part in state.items()
                if isinstance(part, PreTrainedConfig)
            }
        )
    return copies[id(config)]


def _prefer_sdpa(modules: list[nn.Module], configs: list[PreTrainedConfig]) -> None:
    """Flash and flex attention cannot share keys between rows, and torch's attention computes the same."""
    fused = [
        config
        for config in configs
        if any(word in (compat.attention_implementation(config) or "") for word in ("flash", "flex"))
    ]
    if (
        fused
        and all(compat.supports_sdpa(module) for module in modules if isinstance(module, PreTrainedModel))
        and any(compat.calls_attention_interface(module) for module in modules)
        and not any(getattr(config, "attn_logit_softcapping", None) for config in configs)
    ):
        for config in fused:
            compat.set_attention_implementation(config, "sdpa")
