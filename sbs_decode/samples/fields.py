"""The fields of a sample, grouped by what produces them, and work on all of them alike."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

from sbs_decode.text.references import NO_TOKEN, PADDING_END

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

BATCHED = ("token", "row", "input")
"""The kinds of field whose first dimension is B. With the prompts, settings and draws they are a sample."""
NO_CHARACTER = -1


def _per(kind: Literal["token", "row", "flat row", "input", "sample"], filler: float = 0) -> Any:
    """A field with one entry per `kind`. Selecting and joining samples go by this alone."""
    return dataclasses.field(default=None, metadata={"per": kind, "filler": filler})


@dataclass(repr=False, eq=False)
class Rows(ModelOutput):
    """What every search gives."""

    sequences: Tensor
    """`[B * k, L]`: the prompts and the generated tokens, as `generate` returns them."""
    sequences_scores: Tensor = _per("flat row")
    """`[B * k]`: the same numbers as `log_probs`, in the shape that `generate` returns."""
    tokens: Tensor = _per("token")
    """`[B, k, T]`: the generated part, padded."""
    token_log_probs: Tensor = _per("token")
    """`[B, k, T]`: the log-probability of each token, with 0 for padding."""
    token_entropies: Tensor = _per("token")
    """`[B, k, T]`: the entropy of the distribution that each token was drawn from, with 0 for padding."""
    lengths: Tensor = _per("row")
    """`[B, k]`: the number of generated tokens, the EOS included."""
    log_probs: Tensor = _per("row", -math.inf)
    """`[B, k]`: each row's log-probability under the distribution that was sampled."""
    valid: Tensor = _per("row")
    """`[B, k]`: False for fillers."""
    truncated: Tensor = _per("row")
    """`[B, k]`: whether the length limit ended the row, or its text does not fit the grammar."""
    text_codes: Tensor | None = _per("row", NO_CHARACTER)
    """`[B, k, C]`, if it was loaded from JSON Lines: the code points of the `texts`."""


@dataclass(repr=False, eq=False)
class Origin:
    """The call that drew the rows."""

    settings: dict[str, Any] = _per("sample")
    """The strategy, the seed and the generation settings in force."""
    inputs_digest: Tensor | None = _per("input")
    """`[B]`: a hash of each input and the weights, with which `extend` checks that they are the same."""
    max_length: Tensor | None = _per("input")
    """`[B]`: the limit on `lengths`. With `vocab_size` it bounds the entropy of the sequences not drawn."""
    vocab_size: Tensor | None = _per("input")
    """`[B]`: the number of tokens in the vocabulary."""
    root_keys: Tensor | None = _per("input")
    """`[B]`: the key that fixes each search's noise, wherever its input stands in a batch."""
    line_numbers: Tensor | None = _per("input")
    """`[B]`, if it was loaded from JSON Lines: the line of each input, counted from 1."""
    input_keys: Tensor | None = _per("input")
    """`[B]`, once `select` or `cat` has parted an input's `repeats`: a key that they share."""


@dataclass(repr=False, eq=False)
class GumbelOrder:
    """What stochastic beam search adds. It describes these very rows, so others that are taken lose it."""

    gumbels: Tensor | None = _per("row", -math.inf)
    """`[B, k]`: the log-probabilities plus their Gumbel noise, in descending order."""
    threshold: Tensor | None = _per("input")
    """`[B]`: κ, the (k+1)-th largest Gumbel, or -inf when nothing is left."""
    log_unsampled_mass: Tensor | None = _per("input")
    """`[B]`: the log of the total probability of the sequences that were not drawn."""
    trail: Tensor | None = _per("input")
    """The tree of each search, from which `extend` goes on. Its layout is not part of the interface."""
    token_log_residuals: Tensor | None = _per("token")
    """`[B, k, T]`, set in place of the entropies by a search in rounds: the log-probability of the next
    tokens that neither this row nor an earlier one takes. `extend` goes on from them."""


@dataclass(repr=False, eq=False)
class OwnWeights:
    """What the other strategies add."""

    log_weights: Tensor | None = _per("row", -math.inf)
    """`[B, k]`: the log-weights. Such a sample has no Gumbels, threshold or unsampled mass."""


@dataclass(repr=False, eq=False)
class Watched:
    """What `references` add."""

    reference_tokens: Tensor | None = _per("input", NO_TOKEN)
    """`[B, M]`: their tokens, with an EOS after each reference."""
    reference_ends: Tensor | None = _per("input", PADDING_END)
    """`[B, M]`: where in its reference each of those ends."""
    reference_probs: Tensor | None = _per("token")
    """`[B, k, M, T]` float32: the probability that each had at each step of each row."""


@dataclass(repr=False, eq=False)
class Selected:
    """What `distinct_by`, `accept` and a condition add."""

    draws: Samples | None = _per("sample")
    """All that was drawn, which holds the threshold."""
    key_ranks: Tensor | None = _per("row", -1)
    """`[B, k]`, in `draws` only: the row of the result that each draw counts for, or -1 if rejected."""
    keys_wanted: Tensor | None = _per("input")
    """`[B]`, in `draws` only: the number of rows that were asked for."""
    expansions: Tensor | None = _per("input")
    """`[B]`: how many prefixes a conditional search ran the model on."""


def field_names(samples: Any, *kinds: str) -> list[str]:
    return [each.name for each in dataclasses.fields(samples) if each.metadata.get("per") in kinds]


def filler(samples: Samples, name: str) -> float:
    return samples.__dataclass_fields__[name].metadata["filler"]


def mapped(samples: Samples, function: Callable[[Tensor], Tensor], *kinds: str) -> dict[str, Any]:
    """`function` of each field that is set and has one entry per one of `kinds`."""
    return {name: function(samples[name]) for name in field_names(samples, *kinds) if name in samples}


def joined(parts: Sequence[Samples]) -> dict[str, Any]:
    """The fields that all parts have, concatenated along B and padded along the other dimensions."""
    names = (name for name in field_names(parts[0], *BATCHED) if all(name in part for part in parts))
    return {name: _cat_padded([part[name] for part in parts], filler(parts[0], name)) for name in names}


def _cat_padded(tensors: Sequence[Tensor], value: float) -> Tensor:
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        ends = [
            end for axis in range(tensor.ndim - 1, 0, -1) for end in (0, largest[axis] - tensor.shape[axis])
        ]
        return F.pad(tensor, ends, value=value) if any(ends) else tensor

    return torch.cat([*map(padded, tensors)])
