"""PEFT's per-row adapter choices, which it keeps in hooks and which must follow the rows of a beam."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from sbs_decode.errors import InputError
from sbs_decode.hf import compat

_PER_ROW = ("adapter_names", "alora_offsets")


@dataclass
class Adapters:
    per_input: dict[str, list[Any]]
    per_row: dict[str, list[Any]]
    """The very lists that the hooks read."""

    @classmethod
    def take_over(cls, model: nn.Module, batch_size: int) -> Adapters:
        """Make the hooks that are in place read lists of our own."""
        adapters = cls({}, {})
        for hooks, key, name in _per_row_hooks(model):
            values = hooks[key].keywords[name]
            # When PEFT has seen `num_beams`, it has repeated each input's value that many times.
            adapters.per_input[name] = values[:: max(1, len(values) // batch_size)]
            rows = adapters.per_row.setdefault(name, list(adapters.per_input[name]))
            if len(values) % batch_size:
                raise InputError(f"got {len(values)} `{name}` for {batch_size} inputs")
            hooks[key] = partial(hooks[key].func, **{name: rows})
        return adapters

    def follow(self, inputs: Tensor) -> None:
        """Set the adapters for a forward pass whose rows belong to `inputs`."""
        for name, values in self.select(inputs).per_input.items():
            self.per_row[name][:] = values

    def select(self, inputs: Tensor) -> Adapters:
        chosen = {name: [values[i] for i in inputs.tolist()] for name, values in self.per_input.items()}
        return Adapters(chosen, self.per_row)


def remove_adapter_hooks(model: nn.Module) -> None:
    """PEFT leaves its hooks on the model when `generate` raises."""
    for hooks, key, _ in _per_row_hooks(model):
        del hooks[key]


def _per_row_hooks(model: nn.Module) -> Iterator[tuple[dict[int, Any], int, str]]:
    for module in model.modules():
        for key, hook in list(compat.forward_pre_hooks(module).items()):
            for name in _PER_ROW:
                if isinstance(hook, partial) and name in hook.keywords:
                    yield compat.forward_pre_hooks(module), key, name
