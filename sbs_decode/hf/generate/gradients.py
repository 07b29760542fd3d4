"""Let gradients through the preparation that `generate` does, which it wraps in `no_grad`."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


@contextmanager
def gradients_in_generate(model: nn.Module) -> Iterator[None]:
    """Turn gradients back on between the model's modules. A `no_grad` inside a module still holds."""
    mode, thread = _GradientsOn(), threading.get_ident()

    def count(change: int) -> Any:
        def hook(*_: Any) -> None:
            if threading.get_ident() == thread:
                mode.switch_on()
                mode.depth += change

        return hook

    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(module.register_forward_pre_hook(count(1)).remove)
            stack.callback(module.register_forward_hook(count(-1), always_call=True).remove)
        with torch.enable_grad(), mode:
            yield


class _GradientsOn(TorchFunctionMode):
    depth = 0
    """How many forward passes of modules are running."""

    def switch_on(self) -> None:
        if not self.depth and not torch.is_grad_enabled():
            torch.set_grad_enabled(True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.switch_on()
        return func(*args, **kwargs or {})
