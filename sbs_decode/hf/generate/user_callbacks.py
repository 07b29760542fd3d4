"""Processors and criteria of unknown code, which expect the rows of a stock beam and may keep state."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.errors import UnsupportedSettingError
from sbs_decode.hf.generate.groups import RowGroups
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.generate.rows import Rows
from sbs_decode.hf.generate.stock_processors import widened
from sbs_decode.search.table import Array

_MOST_EXAMPLES, _MOST_KEPT_SCORES = 8, 2**24


class UserCallback:
    """Calls one with at least k rows for each input.

    Rows trade slots between steps, so state kept per row would give a wrong distribution. It keeps a few
    calls, which `check` repeats backwards with their rows rotated. An earlier check would disturb such state.
    """

    def __init__(self, callback: Any, request: Request, k: int) -> None:
        self._callback, self._request, self._k = callback, request, k
        self._examples: dict[float, list[Any]] = {}
        """The ids, scores and result of the last call, and of those that changed the most values."""

    def __call__(self, rows: Rows, scores: Tensor | None) -> Tensor:
        return rows.by_length(self._on_full_beam, widened(scores))

    def check(self) -> None:
        for ids, scores, expected in sorted(self._examples.values(), key=lambda each: -each[0].shape[2]):
            try:
                result = self._call(ids.roll(1, 1), None if scores is None else scores.roll(1, 1)).roll(-1, 1)
            except Exception as error:
                raise refusal(self._callback) from error
            if not torch.allclose(result.float(), expected.float(), 1e-4, 1e-4, equal_nan=True):
                raise refusal(self._callback)

    def _on_full_beam(self, ids: Tensor, scores: Tensor | None, inputs: Array) -> Tensor:
        prompts = self._request.prompts
        groups = RowGroups(torch.from_numpy(inputs).to(ids.device), len(prompts), min_width=self._k)
        # An input with nothing left to extend shows its prompt and padding, like a finished row.
        idle = F.pad(prompts, (0, ids.shape[1] - prompts.shape[1]), value=self._request.pad_token_id)
        ids = torch.where(groups.counts[:, None, None] > 0, groups.to_grid(ids), idle[:, None])
        scores = None if scores is None else groups.to_grid(scores)
        result = self._call(ids, scores)

        effect = int((result if scores is None else result != scores).count_nonzero())
        example = [each if each is None else each.detach() for each in (ids, scores, result)]
        self._examples |= {effect: example, math.inf: example}
        if len(self._examples) > 1 + max(1, min(_MOST_EXAMPLES, _MOST_KEPT_SCORES // result.numel())):
            del self._examples[min(self._examples)]
        return groups.from_grid(result).clone()

    def _call(self, ids: Tensor, scores: Tensor | None) -> Tensor:
        if scores is not None:
            return self._callback(ids.flatten(0, 1), scores.flatten(0, 1).clone()).unflatten(0, ids.shape[:2])
        rows = ids.flatten(0, 1)
        stops = torch.as_tensor(self._callback(rows, None))
        if stops.numel() < len(rows):  # one verdict for a whole batch, so each row is made a batch
            stops = torch.tensor([bool(self._callback(row[None], None)) for row in rows])
        return stops.to(ids.device, torch.bool, copy=True).reshape(ids.shape[:2])


def refusal(callback: Any) -> UnsupportedSettingError:
    name = getattr(callback, "__name__", type(callback).__name__)
    return UnsupportedSettingError(
        f"{name} cannot follow a beam, whose rows fork and trade places: its result for a row must depend "
        "only on that row's tokens, scores and input, not on earlier calls, other rows or their number. "
        "A processor that needs state can be a `sbs_decode.StatefulLogitsProcessor`, and for a schema, "
        "pattern or grammar there is `grammar=`"
    )
