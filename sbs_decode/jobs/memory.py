"""Batches that fill a device, and that shrink when they do not fit."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from sbs_decode.text.prompts import Prompt

Result = TypeVar("Result")

_MAX_ROWS = 8192  # bounds the work that an interruption loses
_USABLE_SHARE = 0.6  # of the free memory; the rest is for activations and fragmentation
_BYTES_PER_LOGIT = 16  # a few float32 tensors of the vocabulary's size
# torch's allocators raise a plain RuntimeError on some devices.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def free_memory(device: torch.device) -> int:
    """An accelerator's free bytes. It is 0 for a CPU, which gains nothing from large batches."""
    if device.type == "mps":
        return max(1, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] if hasattr(module, "mem_get_info") else 0


def inputs_that_fit(model: Any, free_bytes: int, rows_per_input: int, tokens_per_row: int) -> int:
    """A rough count, from the cache and the logits of each row. `Halving` makes up for an error."""
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 4096) // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    cache = 2 * getattr(config, "num_hidden_layers", 32) * width * tokens_per_row * model.dtype.itemsize
    rows = min(_MAX_ROWS, int(_USABLE_SHARE * free_bytes / (cache + _BYTES_PER_LOGIT * config.vocab_size)))
    return max(1, rows // rows_per_input)


def is_out_of_memory(error: BaseException) -> bool:
    is_allocator = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY)
    return is_allocator or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Halving(Generic[Result]):
    """Calls a function on a batch, or on its halves if memory runs out. Each input has its own seed, so the
    results are the same.
    """

    def __init__(self, run: Callable[[Sequence[Prompt]], list[Result]]) -> None:
        self._run = run
        self._failures: list[tuple[int, int]] = []

    def __call__(self, batch: Sequence[Prompt]) -> list[Result]:
        size, length = len(batch), max(len(prompt.ids) for prompt in batch)
        if not any(
            size >= other_size and length >= other_length for other_size, other_length in self._failures
        ):
            try:
                return self._run(batch)
            except (MemoryError, RuntimeError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            # Only outside the handler has the traceback let go of the failed search's tensors.
            gc.collect()
            self._failures.append((size, length))
        return self(batch[: size // 2]) + self(batch[size // 2 :])
