"""Teacher forcing that reads each prompt once, and then a window of positions at a time.

A window runs only the rows that are unfinished and differ from one another.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from sbs_decode.hf import compat
from sbs_decode.hf.engine.prefill import Prefill
from sbs_decode.hf.engine.rows import features_by_row
from sbs_decode.hf.engine.window_cache import WindowCache
from sbs_decode.hf.generate.request import Request

# What a further pass costs, in tokens: a fixed part, and a part for each cached position that it copies.
_PASS_ON_CPU, _PASS_ON_ACCELERATOR, _PER_CACHED_POSITION = 96, 1024, 1 / 32
# Without a gradient a window's memory is freed after it, so one ends when it holds this many passes' worth.
_MAX_PASSES_WORTH = 3
_READ_AFTER_PROMPT = ("attention_mask", "decoder_attention_mask", "position_ids", "encoder_outputs")


class SharedPrefixes:
    """The distinct prefixes of sequences. The first row that has a prefix is its leader."""

    def __init__(self, tokens: Tensor, lengths: Tensor, input_count: int) -> None:
        self.tokens, self.copies = tokens, len(tokens) // input_count
        ids, ends = tokens.tolist(), lengths.tolist()
        self.leaders: list[dict[int, int]] = []
        """For each step, the leader of each row that has a token there."""
        keys = {row: (row // self.copies, 0) for row, end in enumerate(ends) if end}
        while keys:
            step, first = len(self.leaders), dict[tuple[int, int], int]()
            leaders = {row: first.setdefault(key, row) for row, key in keys.items()}
            keys = {row: (leader, ids[row][step]) for row, leader in leaders.items() if ends[row] > step + 1}
            self.leaders.append(leaders)


class Window(NamedTuple):
    start: int
    rows: list[int]
    """They include the leaders of all its steps."""
    logits: Tensor
    """`[rows, steps, V]`."""


def is_one_pass_cheaper(request: Request, shared: SharedPrefixes) -> bool:
    """With a gradient, each pass writes one for every weight, which a few tokens cannot make up for."""
    rows, steps = shared.tokens.shape
    return torch.is_grad_enabled() and rows * (request.prompt_length + steps) < 2 * _pass_cost(shared.tokens)


def forced_windows(prefill: Prefill, shared: SharedPrefixes) -> Iterator[Window]:
    """The model must read its cache as plain keys and values."""
    model, tokens = prefill.model, shared.tokens
    rows = sorted({*shared.leaders[0].values()})
    places = {row: row // shared.copies for row in rows}
    yield Window(0, rows, prefill.logits[[*places.values()], None])

    ((cache_name, prefilled),) = prefill.caches.items()
    cache = WindowCache(prefilled)
    for start, end, rows in _cuts(prefill, shared):
        parents = [places[shared.leaders[start - 1][row]] for row in rows]
        places = {row: place for place, row in enumerate(rows)}
        inputs = torch.tensor(rows) // shared.copies
        cache.follow(inputs, torch.tensor(parents))
        prefill.request.adapters.follow(inputs)
        names = [name for name in _READ_AFTER_PROMPT if name in prefill.kwargs]
        kwargs = {name: features_by_row(prefill, name, inputs, is_unread=False) for name in names}
        if end > 2:  # the prefill's arguments already cover one new token
            kwargs = compat.next_step_kwargs(model, ModelOutput(), kwargs, end - 2)
        arguments = model.prepare_inputs_for_generation(
            tokens[rows, start - 1 : end - 1], **kwargs, **{cache_name: cache.cache}, use_cache=True
        )
        yield Window(start, rows, model(**arguments, return_dict=True).logits)


def _pass_cost(tensor: Tensor) -> int:
    return _PASS_ON_CPU if tensor.is_cpu else _PASS_ON_ACCELERATOR


def _cuts(prefill: Prefill, shared: SharedPrefixes) -> Iterator[tuple[int, int, list[int]]]:
    """Each window's steps and rows. One ends when its repeats and padding would cost more than a new pass."""
    fixed_cost = _pass_cost(prefill.logits)
    encoded = prefill.kwargs.get("encoder_outputs")
    context = prefill.request.prompt_length + (0 if encoded is None else encoded[0].shape[1])
    start, rows, needed = 1, set[int](), 0
    for step in range(1, len(shared.leaders)):
        leaders = {*shared.leaders[step].values()}
        slots = len(rows | leaders) * (step + 1 - start)
        cost = fixed_cost + _PER_CACHED_POSITION * len(leaders) * (context + step)
        is_too_large = slots > _MAX_PASSES_WORTH * cost and not torch.is_grad_enabled()
        if rows and (slots - needed - len(leaders) > cost or is_too_large):
            yield start, step, sorted(rows)
            start, rows, needed = step, set(), 0
        rows |= leaders
        needed += len(leaders)
    if rows:
        yield start, len(shared.leaders), sorted(rows)
