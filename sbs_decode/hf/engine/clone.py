"""A private stand-in for the caller's model, so that decoding never changes the original."""

import copy
from typing import TypeVar

from torch import nn

from sbs_decode.errors import InputError
from sbs_decode.hf.engine.linear import FastLinear

Module = TypeVar("Module", bound=nn.Module)

# What a call can add to or replace in: PEFT and transformers register hooks as they run.
_OWN_ATTRIBUTES = (
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_parameters",
)


def weight_sharing_clone(model: Module, differentiable: bool = False) -> Module:
    """The same weights in a new tree of modules, in eval mode, and faster unless `differentiable`.

    Whatever a forward pass stores on a module lands on the twin, so threads can share a model. A model
    that cannot have a twin stands for itself, and must be in eval mode already.
    """
    modules = list(model.modules())
    if any(map(_is_tied_to_itself, modules)):
        if any(module.training for module in modules):
            raise InputError(
                "the model is in training mode, where it has no fixed distribution: call `model.eval()` first"
            )
        return model

    # PEFT can take a merged adapter out of the weights in the middle of a forward pass.
    has_fixed_weights = not any(vars(module).get("merged_adapters") for module in modules)
    twins = {module: object.__new__(type(module)) for module in modules}
    for module, twin in twins.items():
        state = vars(twin)
        state.update(vars(module), training=False)
        state.update({name: state[name].copy() for name in _OWN_ATTRIBUTES})
        state["_modules"] = {name: twins.get(child) for name, child in module._modules.items()}  # type: ignore[arg-type]
        if "generation_config" in state:
            state["generation_config"] = copy.copy(state["generation_config"])
        for name, buffer in module._buffers.items():
            if name.endswith("inv_freq") and buffer is not None:  # LongRoPE overwrites it in place
                twin._buffers[name] = buffer.clone()
        if not differentiable and FastLinear.suits(module):
            FastLinear.take_over(twin, module, has_fixed_weights)
    return twins[model]  # type: ignore[return-value]


def _is_tied_to_itself(module: nn.Module) -> bool:
    """Whether a wrapper, such as accelerate's or a compiler's, would call the original from a twin."""
    # RWKV rescales its weights in place, and notes on the module that it has.
    rescales = "layers_are_rescaled" in vars(module)
    return rescales or module._compiled_call_impl is not None or "forward" in vars(module)
