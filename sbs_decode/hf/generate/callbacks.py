"""Run logits processors and stopping criteria on active prefixes, whose rows change at every step."""

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import logits_process

from sbs_decode.errors import UnsupportedSettingError
from sbs_decode.hf import compat
from sbs_decode.hf.engine.groups import RowGroups
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.generate.stateful import StatefulLogitsProcessor, WithStates

Callback = Callable[[Tensor, Tensor | None, Tensor], Tensor]
"""Called with the token ids `[N, L]`, the scores `[N, V]` if any, and each row's input `[N]`."""

# transformers' own classes whose result for a row depends on that row alone.
_ROW_WISE = {
    "EosTokenCriteria",
    "EpsilonLogitsWarper",
    "EtaLogitsWarper",
    "ExponentialDecayLengthPenalty",
    "ForcedEOSTokenLogitsProcessor",
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
    "MaxLengthCriteria",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "MinPLogitsWarper",
    "StopStringCriteria",
    "SuppressTokensAtBeginLogitsProcessor",
    "SuppressTokensLogitsProcessor",
    "TemperatureLogitsWarper",
    "TopHLogitsWarper",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
    "TypicalLogitsWarper",
    "WhisperTimeStampLogitsProcessor",
}
# Row-wise too, but they read the prompt, and would take its padding for text.
_READ_PROMPT = {
    "ForcedBOSTokenLogitsProcessor",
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
_STATEFUL = (
    logits_process.ClassifierFreeGuidanceLogitsProcessor,
    logits_process.SynthIDTextWatermarkLogitsProcessor,
    logits_process.UnbatchedClassifierFreeGuidanceLogitsProcessor,
    transformers.MaxTimeCriteria,
)


def adapt(callback: Any, request: Request, k: int) -> Callback:
    """Make a processor or criterion callable on any set of rows, or refuse it by name."""
    kind = type(callback)
    stock_name = kind.__name__ if kind.__module__.startswith("transformers.") else None
    if isinstance(callback, StatefulLogitsProcessor):
        return WithStates(callback, request.prompts.shape[1])
    if isinstance(callback, _STATEFUL):
        raise _refusal(callback)
    if stock_name in _ROW_WISE:
        return lambda ids, scores, inputs: callback(ids, scores)
    if stock_name in _READ_PROMPT and (process := _without_padding(callback, request)):
        return process
    if stock_name in _READ_SOURCE and (setting := request.settings.get(_READ_SOURCE[stock_name])):
        return _per_input([_on_source(kind, setting, each) for each in _unpadded_sources(request)], request)
    if kind is transformers.PrefixConstrainedLogitsProcessor:
        return _allow_only(compat.allowed_tokens_function(callback))
    return _OnFullBeam(callback, request, k)


def _without_padding(processor: Any, request: Request) -> Callback | None:
    ignored = getattr(processor, "prompt_ignore_length", None)
    if isinstance(ignored, Tensor):  # a repetition penalty with a length for each input
        if ignored.tolist() != request.padding:
            return None
        processor = type(processor)(processor.penalty)
    elif ignored or not any(request.padding):
        return lambda ids, scores, inputs: processor(ids, scores)
    return _per_input([processor] * len(request.prompts), request)


def _on_source(kind: Any, setting: Any, source: Tensor) -> Any:
    if kind.__name__ == "EncoderRepetitionPenaltyLogitsProcessor":  # it may need a source for each row
        return lambda ids, scores: kind(setting, source.expand(len(ids), -1))(ids, scores)
    return kind(setting, source[None])


def _per_input(processors: list[Any], request: Request) -> Callback:
    """Give each input's rows to its own processor, with the padding cut off."""
    starts = [min(padding, request.prompts.shape[1]) for padding in request.padding]

    def process(ids: Tensor, scores: Any, inputs: Tensor) -> Tensor:
        result = torch.empty_like(scores)
        for index in inputs.unique().tolist():
            rows = inputs == index
            result[rows] = processors[index](ids[rows, starts[index] :], scores[rows])
        return result

    return process


def _unpadded_sources(request: Request) -> list[Tensor]:
    mask = request.model_kwargs.get("attention_mask")
    if mask is None or mask.shape != request.sources.shape:
        return list(request.sources)
    return [source[is_text.bool()] for source, is_text in zip(request.sources, mask, strict=True)]


def _allow_only(allowed_tokens: Callable[[int, Tensor], list[int]]) -> Callback:
    def process(ids: Tensor, scores: Any, inputs: Tensor) -> Tensor:
        allowed = allowed_mask([*map(allowed_tokens, inputs.tolist(), ids)], scores.shape[1])
        return scores.masked_fill(~allowed.to(scores.device), -math.inf)

    return process


def allowed_mask(token_lists: list[list[int]], vocab_size: int) -> Tensor:
    mask = torch.zeros(len(token_lists), vocab_size, dtype=torch.bool, device="cpu")
    for row, tokens in zip(mask, token_lists, strict=True):
        row[torch.as_tensor(tokens, dtype=torch.long).cpu()] = True
    return mask


class _OnFullBeam:
    """Calls unknown code with at least k rows for each input, and checks that it keeps no state.

    Rows trade slots between steps, so state kept per row would give a wrong distribution. After each
    call the previous one is repeated with its rows rotated, and must give the same answer.
    """

    def __init__(self, callback: Any, request: Request, k: int) -> None:
        self.callback = callback
        self.request = request
        self.k = k
        self.previous: tuple[Tensor, Tensor | None, Tensor] | None = None

    def __call__(self, ids: Tensor, scores: Tensor | None, inputs: Tensor) -> Tensor:
        prompts = self.request.prompts
        groups = RowGroups(inputs, len(prompts), min_width=self.k)
        # An input with nothing left to extend shows its prompt and padding, like a finished row.
        idle = torch.nn.functional.pad(
            prompts, (0, ids.shape[1] - prompts.shape[1]), value=self.request.pad_token_id
        )
        ids = torch.where(groups.counts[:, None, None] > 0, groups.to_grid(ids), idle[:, None])
        scores = None if scores is None else groups.to_grid(scores)
        result = self._call(ids, scores)
        self._replay(*(self.previous or (ids, scores, result)))
        self.previous = ids, scores, result
        return groups.from_grid(result).clone()

    def _call(self, ids: Tensor, scores: Tensor | None) -> Tensor:
        if scores is not None:
            return self.callback(ids.flatten(0, 1), scores.flatten(0, 1).clone()).unflatten(0, ids.shape[:2])
        rows = ids.flatten(0, 1)
        stops = torch.as_tensor(self.callback(rows, None))
        if stops.numel() < len(rows):  # one verdict for a whole batch, so each row is made a batch
            stops = torch.tensor([bool(self.callback(row[None], None)) for row in rows])
        return stops.to(ids.device, torch.bool, copy=True).reshape(ids.shape[:2])

    def _replay(self, ids: Tensor, scores: Tensor | None, expected: Tensor) -> None:
        try:
            result = self._call(ids.roll(1, 1), None if scores is None else scores.roll(1, 1)).roll(-1, 1)
        except Exception as error:
            raise _refusal(self.callback) from error
        if not torch.equal(result, expected) and not torch.allclose(
            result, expected, 1e-4, 1e-4, equal_nan=True
        ):
            raise _refusal(self.callback)


def _refusal(callback: Any) -> UnsupportedSettingError:
    name = getattr(callback, "__name__", type(callback).__name__)
    return UnsupportedSettingError(
        f"{name} cannot follow a beam, whose rows fork and trade places: its result for a row must depend "
        "only on that row's tokens, scores and input, not on earlier calls, other rows or their number. "
        "A processor that needs state can be a `sbs_decode.StatefulLogitsProcessor`, and for a schema, "
        "pattern or grammar there is `grammar=`"
    )
