"""Borrow the caller's model for decoding, and leave it as it was found."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from sbs_decode.hf import compat
from sbs_decode.hf.engine.checksum import Checksums
from sbs_decode.hf.engine.linear import use_fast_layers
from sbs_decode.hf.engine.optimizing import pass_on_graph_buffers
from sbs_decode.hf.quirks import quirks

_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@contextmanager
def borrowed(model: Any, checksums: Checksums | None = None) -> Iterator[Any]:
    """The model with dropout off. Given the `checksums` of its weights, it is faster but has no gradient.

    It is a weight-sharing clone where possible. Whatever a forward pass stores on a module then lands on
    the clone, so threads can share a model. Otherwise it is the model itself, for one thread at a time.
    """
    modules = list(model.modules())
    if quirks(model).can_clone and not any(map(_is_wrapped, modules)):
        yield _clone(modules, checksums)
        return
    with _locks.setdefault(model, threading.RLock()):
        training = [module for module in modules if module.training]
        try:
            for module in training:
                module.training = False
            yield model
        finally:
            for module in training:
                module.training = True


def _is_wrapped(module: nn.Module) -> bool:
    """Whether a wrapper, such as accelerate's or a compiler's, would call the original from a clone."""
    return compat.is_compiled(module) or "forward" in vars(module) or "generate" in vars(module)


def _clone(modules: list[nn.Module], checksums: Checksums | None) -> nn.Module:
    clones = compat.shallow_copies(modules)
    configs: dict[int, PreTrainedConfig] = {}

    def own_copy(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in configs:
            state = vars(configs.setdefault(id(config), copy.copy(config)))
            state.update(
                {name: own_copy(part) for name, part in state.items() if isinstance(part, PreTrainedConfig)}
            )
        return configs[id(config)]

    for module, clone in clones.items():
        state = vars(clone)
        state["training"] = False
        if isinstance(state.get("config"), PreTrainedConfig):
            state["config"] = own_copy(state["config"])
        if "generation_config" in state:
            state["generation_config"] = copy.copy(state["generation_config"])
        if "rope_type" in state:  # LongRoPE overwrites its frequencies in place
            for name, buffer in module.named_buffers(recurse=False):
                setattr(clone, name, buffer.clone())
    _prefer_sdpa(modules, [*configs.values()])
    if checksums is not None:
        use_fast_layers(clones, checksums)
        pass_on_graph_buffers(clones)
    return clones[modules[0]]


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
