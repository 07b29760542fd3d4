"""Make logits processors and stopping criteria callable on prefixes of any lengths and inputs."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers.generation import logits_process

from sbs_decode.hf.generate import cuts
from sbs_decode.hf.generate.catalogue import CatalogueConstraint
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.generate.rows import Callback, Rows
from sbs_decode.hf.generate.stateful import StatefulLogitsProcessor
from sbs_decode.hf.generate.stock_processors import at_any_lengths, reads_no_tokens, widened
from sbs_decode.hf.generate.user_callbacks import UserCallback, refusal
from sbs_decode.search.prefixes import States
from sbs_decode.search.table import Array

# transformers' other classes whose result for a row depends on that row alone.
_ROW_WISE = {
    "EtaLogitsWarper",
    "ExponentialDecayLengthPenalty",
    "TopHLogitsWarper",
    "WhisperTimeStampLogitsProcessor",
}
# Row-wise too, but they read the prompt, and would take its padding for text.
_READ_PROMPT = {
    "NoBadWordsLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
    "SequenceBiasLogitsProcessor",
    "WatermarkLogitsProcessor",
}
# Those that `generate` builds from the padded batch of sources, each with the setting that it takes.
_READ_SOURCE = {
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
}
# Of all these, the ones that are a few tensor operations, and so can run on every row of a grid.
ON_DEVICE = (
    CatalogueConstraint,
    transformers.EncoderRepetitionPenaltyLogitsProcessor,
    transformers.EtaLogitsWarper,
    transformers.ExponentialDecayLengthPenalty,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.StopStringCriteria,
)
_CUTS: dict[type, Callable[[Tensor, Any], Tensor]] = {
    transformers.MinPLogitsWarper: lambda scores, warper: cuts.min_p(scores, warper.min_p),
    transformers.TopPLogitsWarper: lambda scores, warper: cuts.top_p(scores, warper.top_p),
}
_STATEFUL = (
    logits_process.ClassifierFreeGuidanceLogitsProcessor,
    logits_process.SynthIDTextWatermarkLogitsProcessor,
    logits_process.UnbatchedClassifierFreeGuidanceLogitsProcessor,
    transformers.MaxTimeCriteria,
)


def adapt(callback: Any, request: Request, k: int) -> Callback:
    """One that cannot follow a beam is refused by name."""
    kind = type(callback)
    stock_name = kind.__name__ if kind.__module__.startswith("transformers.") else None
    if kind is CatalogueConstraint:
        return callback.masked
    if isinstance(callback, StatefulLogitsProcessor):
        states = States(callback)
        return lambda rows, scores: callback.process(
            states.of(rows.trie, rows.prefixes), cast(Tensor, None) if scores is None else widened(scores)
        )
    if isinstance(callback, _STATEFUL):
        raise refusal(callback)
    if kind in _CUTS and (callback.min_tokens_to_keep, callback.filter_value) == (1, -math.inf):
        return lambda rows, scores: _CUTS[kind](widened(scores), callback)
    if reads_no_tokens(callback):
        return at_any_lengths(callback)
    if kind is transformers.StopStringCriteria:
        return _on_last_tokens(callback)
    if stock_name in _ROW_WISE:
        return _per_input([callback], [0])
    if stock_name in _READ_PROMPT and (process := _without_padding(callback, request)):
        return process
    if stock_name in _READ_SOURCE and (setting := request.settings.get(_READ_SOURCE[stock_name])):
        return _per_input(
            [_on_source(kind, setting, each) for each in _unpadded_sources(request)], _starts(request)
        )
    return UserCallback(callback, request, k)


def _on_last_tokens(criterion: Any) -> Callback:
    def stops(rows: Rows, scores: None) -> Tensor:
        columns = rows.ends + torch.arange(-criterion.maximum_token_len, 0, device=rows.ids.device)
        # It takes an id past its vocabulary for a token that matches nothing.
        return criterion(rows.ids.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, 2**31), None)

    return stops


def _without_padding(processor: Any, request: Request) -> Callback | None:
    ignored, starts = getattr(processor, "prompt_ignore_length", None), _starts(request)
    if isinstance(ignored, Tensor):  # a repetition penalty with a length for each input
        if ignored.tolist() != request.padding:
            return None
        processor = type(processor)(processor.penalty)
    elif ignored:
        return _per_input([processor], [0])
    if type(processor) is not transformers.RepetitionPenaltyLogitsProcessor:
        return _per_input([processor] * len(starts), starts) if any(starts) else _per_input([processor], [0])

    firsts = torch.tensor(starts).to(request.prompts.device)[:, None]

    def penalised(rows: Rows, scores: Tensor) -> Tensor:
        """It does not count how often a token occurs, so a row's own tokens can pad it."""
        columns = torch.arange(rows.ids.shape[1], device=firsts.device)
        columns = columns.clamp(firsts[rows.input_index], rows.ends - 1)
        return processor(rows.ids.gather(1, columns), widened(scores))

    return penalised


def _starts(request: Request) -> list[int]:
    return [min(padding, request.prompts.shape[1]) for padding in request.padding]


def _on_source(kind: Any, setting: Any, source: Tensor) -> Any:
    if kind.__name__ == "EncoderRepetitionPenaltyLogitsProcessor":  # it may need a source for each row
        return lambda ids, scores: kind(setting, source.expand(len(ids), -1))(ids, scores)
    return kind(setting, source[None])


def _per_input(processors: list[Any], starts: list[int]) -> Callback:
    """Give each input's rows to its own processor, from its own start. A single one serves all inputs."""

    def process(ids: Tensor, scores: Tensor, inputs: Array) -> Tensor:
        index = inputs[0] % len(processors)
        return processors[index](ids[:, starts[index] :], scores)

    return lambda rows, scores: rows.by_length(process, widened(scores), by_input=len(processors) > 1)


def _unpadded_sources(request: Request) -> list[Tensor]:
    mask = request.model_kwargs.get("attention_mask")
    if mask is None or mask.shape != request.sources.shape:
        return list(request.sources)
    return [source[is_text.bool()] for source, is_text in zip(request.sources, mask, strict=True)]
