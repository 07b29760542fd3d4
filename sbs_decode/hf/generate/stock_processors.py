"""transformers' processors that read no tokens, and so can run on finished rows or inside a graph."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as stock
from torch import Tensor


class Bias:
    """Adds the same float32 vector to every row."""

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores + self.vector


class Ban:
    """Masks the same tokens in every row, in place."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens = tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_fill_(1, self.tokens, -math.inf)


_SORTING = {"top_p": stock.TopPLogitsWarper, "mass": stock.TypicalLogitsWarper}


@torch.library.custom_op("sbs_decode::sorted_cut", mutates_args=())
def _sorted_cut(scores: Tensor, setting: str, mass: float, filter_value: float, least: int) -> Tensor:
    """Inductor leaves this whole. That of torch 2.11 fails on a running sum over the vocabulary."""
    cut: Any = _SORTING[setting](mass, filter_value, least)
    return cut(None, scores).contiguous()


_sorted_cut.register_fake(lambda scores, *_: scores.new_empty(scores.shape))

_OF_SCORES = (
    stock.EpsilonLogitsWarper,
    stock.InfNanRemoveLogitsProcessor,
    stock.LogitNormalization,
    stock.MinPLogitsWarper,
    stock.SuppressTokensLogitsProcessor,
    Ban,
    Bias,
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.TypicalLogitsWarper,
)
_OF_SEQUENCES = (stock.NoBadWordsLogitsProcessor, stock.SequenceBiasLogitsProcessor)
_FORCING = (stock.ForcedBOSTokenLogitsProcessor, stock.ForcedEOSTokenLogitsProcessor)
# These change the scores only at some lengths of the prompt and prefix.
_OF_LENGTH: dict[type, Callable[[Any, Any], Any]] = {
    stock.ForcedBOSTokenLogitsProcessor: lambda processor, length: length == 1,
    stock.ForcedEOSTokenLogitsProcessor: lambda processor, length: length == processor.max_length - 1,
    stock.MinLengthLogitsProcessor: lambda processor, length: length < processor.min_length,
    stock.MinNewTokensLengthLogitsProcessor: lambda processor, length: (
        length < processor.prompt_length_to_skip + processor.min_new_tokens
    ),
    stock.SuppressTokensAtBeginLogitsProcessor: lambda processor, length: length == processor.begin_index,
}


def reads_only_scores(processor: Any) -> bool:
    if type(processor) in _OF_SEQUENCES:
        return all(len(tokens) == 1 for tokens in processor.sequence_bias)
    return type(processor) in _OF_SCORES


def reads_no_tokens(processor: Any) -> bool:
    return type(processor) in _OF_LENGTH or reads_only_scores(processor)


def precomputed(processor: Any, logits: Tensor) -> Any:
    """A processor that reads no tokens, in a cheaper form if it only bans or favours some of them."""
    if type(processor) is stock.SuppressTokensLogitsProcessor:
        return Ban(_banned(processor, logits, 1))
    if type(processor) not in _OF_SEQUENCES:
        return processor
    zeros = torch.zeros_like(logits[:1], dtype=torch.float32)
    return Bias(processor(zeros[:, :1].long(), zeros))


def acts_at(processor: Any, length: Any) -> Any:
    """For one length or an array of them."""
    return type(processor) not in _OF_LENGTH or _OF_LENGTH[type(processor)](processor, length)


def processed(scores: Tensor, processors: list[Any], length: int) -> Tensor:
    """Run processors that read no tokens, for rows of `length` tokens."""
    ids = scores.new_empty((), dtype=torch.long).expand(len(scores), length)  # only their shape is read
    for process in processors:
        if not isinstance(process, Ban | Bias):  # adding a bias widens the scores too
            scores = widened(scores)
        if torch.compiler.is_compiling() and type(process) in _SORTING.values():
            setting = "top_p" if hasattr(process, "top_p") else "mass"
            limits = float(getattr(process, setting)), process.filter_value, process.min_tokens_to_keep
            scores = _sorted_cut(scores, setting, *limits)
        else:
            scores = process(ids, scores)
    return scores


def at_any_lengths(processor: Any) -> Callable[[Any, Tensor], Tensor]:
    """A processor that reads no tokens, as a function of `Rows` and their scores."""
    ready: list[Any] = []

    def of_scores(rows: Any, scores: Tensor) -> Tensor:
        ready[:] = ready or [precomputed(processor, scores)]
        return processed(scores, ready, 1)

    def of_length(rows: Any, scores: Tensor) -> Tensor:
        """It only masks, which any dtype can hold."""
        if len(acting := np.flatnonzero(acts_at(processor, rows.lengths))):
            index, length = rows.tensor(acting), int(rows.lengths[acting[0]])
            if type(processor) in _FORCING:
                scores[index] = processed(scores[index], [processor], length).to(scores.dtype)
            else:
                scores[index[:, None], _banned(processor, scores, length)] = -math.inf
        return scores

    return of_length if type(processor) in _OF_LENGTH else of_scores


def widened(scores: Any) -> Any:
    """In at least float32, as processors expect them."""
    return None if scores is None else scores.to(torch.promote_types(scores.dtype, torch.float32))


def _banned(processor: Any, logits: Tensor, length: int) -> Tensor:
    return processed(torch.zeros_like(logits[:1]), [processor], length)[0].isinf().nonzero()[:, 0]
