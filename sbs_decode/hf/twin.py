"""A private stand-in for the caller's model, so that decoding never changes the original."""

from typing import TypeVar

from torch import nn

from sbs_decode.hf.linear import FastLinear

Module = TypeVar("Module", bound=nn.Module)


def inference_twin(model: Module) -> Module:
    """The same weights in a new tree of modules, in eval mode and with faster linear layers.

    Whatever a forward pass stores on a module lands on the twin, so threads can share a model.
    """
    twins: dict[nn.Module, nn.Module] = {}

    def twin_of(module: nn.Module) -> nn.Module:
        if module in twins:
            return twins[module]
        if _is_instrumented(module):
            _refuse_dropout(module)
            return module
        twin = twins[module] = object.__new__(type(module))
        vars(twin).update(vars(module), training=False, _buffers=dict(module._buffers))
        vars(twin)["_modules"] = {
            name: None if child is None else twin_of(child) for name, child in module._modules.items()
        }
        if FastLinear.suits(module):
            FastLinear.take_over(twin, module)
        return twin

    return twin_of(model)  # type: ignore[return-value]


def _is_instrumented(module: nn.Module) -> bool:
    """Whether hooks or wrappers, such as accelerate's, are tied to this very object."""
    compiled = module._compiled_call_impl is not None
    return compiled or "forward" in vars(module) or bool(module._forward_hooks or module._forward_pre_hooks)


def _refuse_dropout(module: nn.Module) -> None:
    if any(isinstance(each, nn.Dropout) and each.training and each.p > 0 for each in module.modules()):
        raise ValueError(
            "dropout is active, so the model has no fixed distribution: call `model.eval()` first"
        )
