"""Prefixes as processors and criteria read them: as token ids, behind their prompts."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbs_decode.hf.generate.groups import FullGrid
from sbs_decode.hf.generate.request import Request
from sbs_decode.search.prefixes import Trie
from sbs_decode.search.table import Array


class Rows:
    """N distinct prefixes of any lengths."""

    def __init__(self, request: Request, trie: Trie, prefixes: Array) -> None:
        self._prompts, self.trie, self.prefixes = request.prompts, trie, prefixes
        self.inputs = trie.inputs[prefixes]
        self.lengths = trie.lengths[prefixes] + request.prompts.shape[1]

    @cached_property
    def ids(self) -> Tensor:
        """`[N, L]`, padded on the right."""
        tokens = self.trie.tokens[self.trie.paths(self.prefixes)[:, 1:]]
        return torch.cat([self._prompts[self.input_index], self.tensor(tokens)], 1)

    @cached_property
    def input_index(self) -> Tensor:
        return self.tensor(self.inputs)

    @cached_property
    def ends(self) -> Tensor:
        """`[N, 1]`: the lengths."""
        return self.tensor(self.lengths[:, None])

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._prompts.device)

    def by_length(
        self, call: Callable[[Tensor, Any, Array], Tensor], scores: Tensor | None, by_input: bool = False
    ) -> Tensor:
        """`call` on the ids, scores and inputs of the rows of each length, and if asked of each input."""
        groups = self.lengths * len(self._prompts) + self.inputs * by_input
        if (groups == groups[0]).all():
            return call(self.ids, scores, self.inputs)
        result = (
            self.ids.new_empty(len(groups), dtype=torch.bool) if scores is None else torch.empty_like(scores)
        )
        for group in np.unique(groups):
            index = self.tensor(members := np.flatnonzero(groups == group))
            ids = self.ids[index, : self.lengths[members[0]]]
            result[index] = call(ids, None if scores is None else scores[index], self.inputs[members]).to(
                result
            )
        return result


class GridRows(Rows):
    """As many rows for each input, all of one length. Nothing about them is copied to or from the device."""

    def __init__(self, ids: Tensor, grid: FullGrid) -> None:
        self.ids, self.input_index, self.ends = ids, grid.inputs, ids.new_full((len(ids), 1), ids.shape[1])
        self.inputs, self._width = np.arange(len(ids)) // grid.width, grid.width
        self.lengths = np.full(len(ids), ids.shape[1])

    def by_length(
        self, call: Callable[[Tensor, Any, Array], Tensor], scores: Any, by_input: bool = False
    ) -> Tensor:
        if not by_input:
            return call(self.ids, scores, self.inputs)
        parts = (slice(start, start + self._width) for start in range(0, len(scores), self._width))
        return torch.cat([call(self.ids[part], scores[part], self.inputs[part]) for part in parts])


Callback = Callable[[Rows, Any], Tensor]
"""A processor, which also gets the scores `[N, V]`, or a criterion, which gets None."""
