"""Attention in which the rows of an input are so many queries on keys that are stored once.

Queries are `[N, query heads, 1, depth]`, and results `[N, 1, query heads, depth]`, as transformers has them.
Masks are additive. The query heads that share a key head are folded into the queries too.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.hf import compat
from sbs_decode.hf.generate.groups import RowGroups

# A shorter prompt costs less to treat as each row's own than to attend to in a second product.
MIN_SHARED_PROMPT = 64
_QUERIES_PER_BLOCK = 64  # of CUDA's memory-efficient kernel
# Joining parts takes several small kernels, which a few short parts would not repay.
_MIN_PARTS, _MIN_PART_LENGTH = 4, 1024


class Own(Protocol):
    """Keys and values that differ from row to row. Tensors are `[N, key heads, queries, depth or length]`."""

    def scores(self, queries: Tensor) -> Tensor: ...

    def weigh(self, weights: Tensor) -> Tensor:
        """The weighted sums of the values, in any shape."""


class KeysAndValues(NamedTuple):
    """Each `[inputs or rows, key heads, length, depth]`."""

    keys: Tensor
    values: Tensor

    def scores(self, queries: Tensor) -> Tensor:
        return queries @ widen(self.keys).mT

    def weigh(self, weights: Tensor) -> Tensor:
        return weights @ widen(self.values)


def attend_shared(
    query: Tensor,
    shared: KeysAndValues,
    mask: Tensor | None,
    groups: RowGroups,
    options: dict[str, Any],
    multiprocessors: int = 0,
) -> Tensor:
    """Attention on each input's keys, under a mask that `pool_mask` has arranged or that broadcasts.

    Given `multiprocessors` to keep busy, it takes CUDA's memory-efficient kernel, which needs a length that
    is a power of two. torch would prefer cuDNN's on some cards, which makes a plan for each shape.
    """
    queries = _pool(query.reshape(len(query), shared.keys.shape[1], -1, query.shape[-1]), groups)
    mask = None if mask is None else mask.to(query.device, query.dtype)
    is_plain = options.get("softcap") is None and options.get("s_aux") is None
    if is_plain and multiprocessors and mask is not None and query.dtype == shared.keys.dtype:
        output = _attend_in_parts(queries, shared, mask, options.get("scaling"), multiprocessors)
    elif is_plain:
        output = F.scaled_dot_product_attention(queries, *shared, mask, scale=options.get("scaling"))
    else:
        scores = shared.scores(widen(queries))
        output = _weights(scores, mask, query, options).to(query.dtype) @ shared.values
    return _unpool(output, groups).reshape(len(query), 1, query.shape[1], -1)


def _attend_in_parts(
    queries: Tensor, shared: KeysAndValues, mask: Tensor, scale: float | None, multiprocessors: int
) -> Tensor:
    """The kernel launches a block for each input, head and 64 queries, however many the keys are.

    Where those are too few for the card, parts of the keys pose as inputs. Their results are then weighed
    by each part's share of the softmax.
    """
    (inputs, heads, count, _), length = queries.shape, shared.keys.shape[2]
    blocks = inputs * heads * math.ceil(count / _QUERIES_PER_BLOCK)
    parts = min(1 << (multiprocessors // blocks).bit_length() >> 1, length // _MIN_PART_LENGTH)
    if parts < _MIN_PARTS:
        return compat.efficient_attention(queries, *shared, mask.expand(-1, heads, count, -1), scale=scale)[0]
    keys, values = (each.unflatten(2, (parts, -1)).transpose(1, 2).flatten(0, 1) for each in shared)
    mask = mask.unflatten(3, (parts, -1)).movedim(3, 1).flatten(0, 1)
    tensors = queries.repeat_interleave(parts, 0), keys, values, mask.expand(-1, heads, count, -1)
    outputs, log_totals = compat.efficient_attention(*tensors, scale=scale, with_totals=True)
    log_totals = log_totals[..., :count].masked_fill(mask.amax(3).isinf(), -math.inf)
    shares = log_totals.unflatten(0, (inputs, parts)).softmax(1)
    return (outputs.unflatten(0, (inputs, parts)) * shares[..., None]).sum(1).to(queries.dtype)


def attend_own(
    query: Tensor, own: Own, key_heads: int, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """Attention on each row's own keys, under a mask that is arranged `by_key_head`.

    Scores and their softmax are at least float32, as inside torch's own kernels.
    """
    rows, heads, _, depth = query.shape
    weights = _weights(own.scores(widen(query).reshape(rows, key_heads, -1, depth)), mask, query, options)
    return own.weigh(weights).view(rows, 1, heads, -1).to(query.dtype)


def attend_shared_and_own(
    query: Tensor,
    shared: KeysAndValues,
    own: Own,
    mask: Tensor | None,
    groups: RowGroups,
    options: dict[str, Any],
) -> Tensor:
    """The same on each input's keys followed by each row's own."""
    queries = widen(query).reshape(len(query), shared.keys.shape[1], -1, query.shape[-1])
    with torch.autocast(query.device.type, enabled=False):
        scores = torch.cat([_unpool(shared.scores(_pool(queries, groups)), groups), own.scores(queries)], -1)
        on_shared, on_own = _weights(scores, mask, query, options).tensor_split([shared.keys.shape[2]], -1)
        output = _unpool(shared.weigh(_pool(on_shared, groups)), groups)
        output = output + own.weigh(on_own).view_as(output)
    return output.to(query.dtype).reshape(len(query), 1, query.shape[1], -1)


def pool_mask(mask: Tensor, query_heads: int, key_heads: int, groups: RowGroups) -> Tensor:
    """A mask for each row, `[N, 1 or query heads, 1, length]`, arranged for `attend_shared`."""
    mask = by_key_head(mask, key_heads)
    return _pool(mask.expand(len(groups.inputs), -1, query_heads // key_heads, -1), groups)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
        if mask.dtype == torch.bool
        else mask
    )


def placeholder(like: Tensor, *shape: int) -> Tensor:
    """Stands for a tensor that only the attention function reads. Any other use shows up as NaN."""
    return like.new_full((), math.nan).expand(shape)


def _weights(scores: Tensor, mask: Tensor | None, query: Tensor, options: dict[str, Any]) -> Tensor:
    """The softmax of products `[., key heads, queries, length]`, with soft-capping and attention sinks."""
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    if (cap := options.get("softcap")) is not None:
        scores, scaling = (scores * (scaling / cap)).tanh_(), cap
    scores = scores * scaling if mask is None else mask.add(scores, alpha=scaling)
    if (sinks := options.get("s_aux")) is None:
        return scores.softmax(-1)
    sinks = sinks.view(scores.shape[1], -1)
    sinks = sinks.repeat(1, scores.shape[2] // sinks.shape[1]).expand(len(scores), -1, -1)
    return torch.cat([scores, sinks[..., None].to(scores.dtype)], -1).softmax(-1)[..., :-1]


def by_key_head(mask: Tensor, key_heads: int) -> Tensor:
    """`[N, 1 or query heads, 1, length]` as `[N, 1 or key heads, 1 or queries, length]`."""
    return mask if mask.shape[1] in (1, key_heads) else mask.reshape(len(mask), key_heads, -1, mask.shape[-1])


def _pool(rows: Tensor, groups: RowGroups) -> Tensor:
    """`[N, heads, queries, x]` to `[B, heads, width * queries, x]`."""
    return groups.to_grid(rows).transpose(1, 2).flatten(2, 3)


def _unpool(pooled: Tensor, groups: RowGroups) -> Tensor:
    return groups.from_grid(pooled.unflatten(2, (groups.width, -1)).transpose(1, 2))


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor
