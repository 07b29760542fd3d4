"""Send a decoder's attention calls to an engine, through transformers' attention interface.

The model gets the name of a registered function that asks this thread's route what to do. With no route it
does what the stock function does, so other threads can go on using the same model.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from sbs_decode.hf import compat
from sbs_decode.hf.quirks import quirks

Route = Callable[[nn.Module, Tensor, Tensor, Tensor, Tensor | None, dict[str, Any]], Tensor | None]
"""Gets the module, query, keys, values, mask and options. Returns the output, or None for the stock one."""


class _Current(threading.local):
    def __init__(self) -> None:
        # An older Dynamo would read a default on the class in place of the thread's own value.
        self.route: Route | None = None
        self.needs_masks = True
        self.watch: Callable[..., None] | None = None


_current = _Current()


class Router:
    """The attention modules of a model's decoder, or none if they cannot be routed."""

    def __init__(self, model: Any) -> None:
        decoder = [*model.get_decoder().modules()]
        kinds: set[Any] = {type(module) for module in (model, *decoder)}
        self.modules = {module for module in decoder if compat.calls_attention_interface(module)}
        configs = {id(module.config): module.config for module in self.modules}
        self._stock = [(config, compat.attention_implementation(config)) for config in configs.values()]
        if (
            any(name not in ("sdpa", "eager") for _, name in self._stock)
            or any(map(compat.is_compiled, (model, *decoder)))
            or (any(map(compat.tests_attention_name, kinds)) and not quirks(model).ignores_attention_name)
        ):
            self.modules, self._stock = set(), []

    @contextmanager
    def __call__(
        self, route: Route | None, needs_masks: bool = True, watch: Callable[..., None] | None = None
    ) -> Iterator[None]:
        """Within this, `route` gets each attention call. Unless it `needs_masks`, the model builds none.

        `watch` is shown the output and the arguments of each call that the stock function takes.
        """
        outer = _current.route, _current.needs_masks, _current.watch
        _current.route, _current.needs_masks, _current.watch = route, needs_masks, watch
        for config, name in self._stock:
            compat.set_attention_implementation(config, _register(name))
        try:
            yield
        finally:
            _current.route, _current.needs_masks, _current.watch = outer
            for config, name in self._stock:
                compat.set_attention_implementation(config, name)


@cache
def _register(stock: str) -> str:
    name = f"sbs_decode_{stock}"
    AttentionInterface.register(name, partial(_attention, stock))
    AttentionMaskInterface.register(name, partial(_mask, stock))
    return name


def _attention(
    stock: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    # Where SDPA accepts these options it ignores them, and a route must compute the same.
    in_force = options if stock == "eager" else options | {"softcap": None, "s_aux": None}
    if (
        _current.route
        and (output := _current.route(module, query, key, value, attention_mask, in_force)) is not None
    ):
        return output.contiguous(), None  # as the stock functions give it
    outputs = compat.stock_attention(module, stock)(module, query, key, value, attention_mask, **options)
    if _current.watch:
        _current.watch(outputs[0], module, query, key, value, attention_mask, in_force)
    return outputs


def _mask(stock: str, *args: Any, **kwargs: Any) -> Tensor | None:
    return AttentionMaskInterface()[stock](*args, **kwargs) if _current.needs_masks else None
