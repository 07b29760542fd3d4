"""Attention in which each row reads its own entries of a shared table, where they lie. It suits a CPU.

The scores are a matrix product sampled at those entries, and the output is a weighted bag of embeddings.
Both cost in proportion to the entries that are read, however large the table is.
"""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor


class Pattern:
    """The entries `[N, L]` that each row reads from tables like `keys`. All layers of a pass can share it."""

    def __init__(self, entries: Tensor, keys: Tensor, query_heads: int) -> None:
        (rows, length), (capacity, key_heads, _) = entries.shape, keys.shape
        heads = torch.arange(key_heads, device="cpu").repeat_interleave(query_heads // key_heads)
        self.index = heads[:, None].add(entries[:, None], alpha=key_heads).flatten()
        self.offsets = torch.arange(0, len(self.index) + 1, length, device="cpu")
        _silence_beta_notice()
        # The kernel takes each index as it comes, so they need be neither sorted nor distinct.
        self.products = torch.sparse_csr_tensor(
            self.offsets,
            self.index,
            keys.new_zeros(len(self.index)),
            (rows * query_heads, capacity * key_heads),
            device="cpu",
            check_invariants=False,
        )
        self.scores = self.products.values().view(rows, key_heads, -1, length)


class Table:
    """Keys and values, each `[entries, heads, depth]`. The keys must be at least float32."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values
        self.key_columns, self.value_rows = keys.flatten(0, 1).T, values.flatten(0, 1)


class Gathered(NamedTuple):
    """The keys and values that a pattern picks from a table."""

    table: Table
    pattern: Pattern

    def scores(self, queries: Tensor) -> Tensor:
        """The next call on the same pattern overwrites them."""
        products = self.pattern.products
        torch.sparse.sampled_addmm(
            products, queries.flatten(0, 2), self.table.key_columns, beta=0, out=products
        )
        return self.pattern.scores

    def weigh(self, weights: Tensor) -> Tensor:
        values, pattern = self.table.value_rows, self.pattern
        weights = weights.to(values.dtype).flatten()
        return torch.embedding_bag(
            values, pattern.index, pattern.offsets, per_sample_weights=weights, include_last_offset=True
        )[0]


@functools.cache
def _silence_beta_notice() -> None:
    """torch gives it once, for a process's first sparse matrix."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        torch.ones(1, 1, device="cpu").to_sparse_csr()
