"""A transformers model as an engine: a decoder, with the request's processors and stopping criteria."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, TemperatureLogitsWarper

from sbs_decode.core.devices import float64_device
from sbs_decode.core.engine import Engine
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.layouts import Prefix, Prefixes
from sbs_decode.core.step import Policy, Step
from sbs_decode.core.vocabulary import Predictions
from sbs_decode.hf import compat
from sbs_decode.hf.engine.buffers import BucketedBuffers, Buffers, ReusedBuffers
from sbs_decode.hf.engine.clone import has_dynamic_rope
from sbs_decode.hf.engine.fixed_rows import FixedRows
from sbs_decode.hf.engine.masked_cache import MaskedCache
from sbs_decode.hf.engine.optimizing import graph_buffers
from sbs_decode.hf.engine.padding import is_misled_by_padding
from sbs_decode.hf.engine.pool_cache import PoolCache
from sbs_decode.hf.engine.prefill import Prefill
from sbs_decode.hf.engine.rows import RowDecoder
from sbs_decode.hf.engine.staggered_rows import StaggeredRows
from sbs_decode.hf.engine.tree import TreeDecoder, can_use_tree
from sbs_decode.hf.engine.unpadded import UnpaddedDecoders
from sbs_decode.hf.generate.callbacks import adapt
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.generate.stock_processors import reads_no_tokens
from sbs_decode.hf.limits import hard_position_limit, past_the_limit, position_limit

Use = Literal["beam", "fixed beam", "any depths"]
"""How an engine will be searched. A "fixed beam" never waits for the device, so an accelerator runs all
its slots in place of counting the active ones. Searches after the first, which add a few rows to some
inputs, do count them. "any depths" means through `logits_after`."""

# Under a mask, each query meets the entries of all its input's rows, so the work is quadratic in them.
_MAX_MASKED_ROWS = 256


def _decoder_for(
    prefill: Prefill, rows_per_input: int, use: Use, buffers: Buffers | None = None
) -> TreeDecoder | RowDecoder:
    if can_use_tree(prefill):
        if buffers is None and all(read.layer.keys.is_cpu for read in prefill.reads.values()):
            return TreeDecoder(prefill, PoolCache(prefill, rows_per_input))
        if use == "any depths" or rows_per_input <= _MAX_MASKED_ROWS:
            return TreeDecoder(prefill, MaskedCache(prefill, rows_per_input, buffers or Buffers()))
    return RowDecoder(prefill)


def _is_accelerator(device: torch.device) -> bool:
    """Whether the search's own state would be on one."""
    return float64_device(device).type != "cpu"


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class ModelEngine(Engine):
    """Serves one request after another: `prefill` one, search it any number of times, prefill the next."""

    decoder: TreeDecoder | RowDecoder | UnpaddedDecoders
    _rows: FixedRows | StaggeredRows | None
    """What runs the steps of this search, unless it has packed rows."""
    _next_rows: FixedRows | StaggeredRows | None

    def prefill(self, request: Request, k: int, repeats: int = 1, use: Use = "beam") -> "ModelEngine":
        """Read the prompts, and choose the decoder and layout for `repeats` beams of width k per input."""
        self.request = request
        self.batch_size, self.max_length = len(request.prompts), request.max_new_tokens
        self._hard_limit = hard_position_limit(request.model)
        self._adapt_callbacks(k)

        buffers = None
        with self._within_positions(range(self.batch_size), 0):
            if is_misled_by_padding(request):
                self.decoder = UnpaddedDecoders(
                    request, lambda part: _decoder_for(Prefill(part), k * repeats, use)
                )
            else:
                prefill = Prefill(request)
                self.vocab_size = prefill.logits.shape[1]
                if use == "fixed beam" and repeats == 1 and self._can_fix_rows(prefill.logits.device):
                    buffers = self._graph_buffers(prefill.logits.device) or BucketedBuffers()
                self.decoder = _decoder_for(prefill, k * repeats, use, buffers)
        self.device = float64_device(self.decoder.device)

        self._rows = self._next_rows = None
        if buffers is not None and isinstance(self.decoder, TreeDecoder):
            is_compiled = isinstance(buffers, ReusedBuffers)
            self._next_rows = FixedRows(
                self.decoder, self._stock_processors, self._eos_tokens, self.temperature, is_compiled
            )
        return self

    def try_to_stagger(self) -> bool:
        decoder = self.decoder
        if (
            isinstance(decoder, TreeDecoder)
            and type(decoder.tree) is PoolCache
            and decoder.has_position_per_row
            and self._reads_no_tokens()
            and self._fits(position_limit(self.request.model))
        ):
            self._next_rows = StaggeredRows(
                decoder, self._stock_processors, self._eos_tokens, self.temperature
            )
        return isinstance(self._next_rows, StaggeredRows)

    def start(self, searches: int, k: int) -> None:
        self._rows, self._next_rows = self._next_rows, None
        self.has_fixed_shapes = isinstance(self._rows, FixedRows)
        if self._rows:
            self._rows.start(searches, k)
        else:
            super().start(searches, k)

    def run(self, policy: Policy, beam: Nodes) -> tuple[Step, Predictions]:
        return self._rows.run(policy, beam) if self._rows else super().run(policy, beam)

    @property
    def active(self) -> Tensor:
        return self._rows.active if self._rows else super().active

    def is_done(self) -> bool:
        return self._rows.is_done() if self._rows else super().is_done()

    def logits(self, prefixes: Prefixes) -> Tensor:
        with self._within_positions(prefixes.inputs, prefixes.tokens.shape[1]):
            return self._process(self.decoder(prefixes), prefixes)

    def logits_after(self, prefixes: Sequence[Prefix]) -> Tensor:
        if not isinstance(self.decoder, TreeDecoder):
            return super().logits_after(prefixes)
        index, longest = max(prefixes, key=lambda each: len(each[1]) - self.request.padding[each[0]])
        with self._within_positions([index], len(longest)):
            logits = self.decoder.logits_after(prefixes)
        if not self._processors:
            return logits
        scores = logits.new_empty(logits.shape, dtype=torch.promote_types(logits.dtype, torch.float32))
        for length in {len(tokens) for _, tokens in prefixes}:
            rows = [row for row, (_, tokens) in enumerate(prefixes) if len(tokens) == length]
            scores[rows] = self._process(logits[rows], Prefixes.of([prefixes[row] for row in rows])).to(
                scores
            )
        return scores

    def is_finished(self, prefixes: Prefixes) -> Tensor:
        last = prefixes.tokens[:, -1]
        verdicts = [last == token for token in self._eos_tokens]
        if self._criteria:
            input_ids, inputs = self._with_prompts(prefixes)
            verdicts += [stops(input_ids, None, inputs).to(last.device) for stops in self._criteria]
        return functools.reduce(torch.logical_or, verdicts) if verdicts else last < 0

    def _can_fix_rows(self, device: torch.device) -> bool:
        """Finished rows run on, so nothing may read their tokens, nor may their positions run out."""
        return _is_accelerator(device) and self._reads_no_tokens() and self._fits(self._hard_limit)

    def _reads_no_tokens(self) -> bool:
        return not self._criteria and all(map(reads_no_tokens, self._stock_processors))

    def _graph_buffers(self, device: torch.device) -> ReusedBuffers | None:
        request, model = self.request, self.request.model
        if not _has_graphs(device) or request.config.disable_compile or request.adapters.per_input:
            return None
        # Past its stated limit a model may rebuild its table of positions, and dynamic RoPE tests for that.
        has_fixed_positions = self._fits(position_limit(model)) and not any(
            map(has_dynamic_rope, model.modules())
        )
        return graph_buffers(model) if has_fixed_positions and compat.can_be_one_graph(model) else None

    def _fits(self, positions: int | None) -> bool:
        return positions is None or self.request.prompt_length + self.max_length - 1 <= positions

    def _adapt_callbacks(self, k: int) -> None:
        processors, criteria = list(self.request.processors), self.request.criteria
        # The search applies the temperature, EOS and the length limit itself, without reading whole rows.
        self.temperature = 1.0
        if processors and type(processors[-1]) is TemperatureLogitsWarper:
            self.temperature = processors.pop().temperature
        at_eos = [each for each in criteria if type(each) is EosTokenCriteria]
        self._eos_tokens = [token for each in at_eos for token in each.eos_token_id.flatten().tolist()]
        others = [each for each in criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria)]
        self._stock_processors = processors
        self._processors = [adapt(processor, self.request, k) for processor in processors]
        self._criteria = [adapt(criterion, self.request, k) for criterion in others]

    def _process(self, scores: Tensor, prefixes: Prefixes) -> Tensor:
        if self._processors:
            input_ids, inputs = self._with_prompts(prefixes)
            scores = scores.to(input_ids.device, torch.promote_types(scores.dtype, torch.float32))
            for process in self._processors:
                scores = process(input_ids, scores, inputs)
        return scores

    def _with_prompts(self, prefixes: Prefixes) -> tuple[Tensor, Tensor]:
        prompts = self.request.prompts
        inputs = prefixes.inputs.to(prompts.device)
        return torch.cat([prompts[inputs], prefixes.tokens.to(prompts.device)], 1), inputs

    @contextmanager
    def _within_positions(self, inputs: Sequence[int] | Tensor, depth: int) -> Iterator[None]:
        """Name the cause when a pass fails beyond the model's last position. Many models can go on."""
        request = self.request
        length = request.prompt_length + depth
        # On CUDA, a lookup past the end of a table would kill the process's context.
        if self._hard_limit is not None and length > self._hard_limit:
            padding = min(request.padding[int(index)] for index in inputs)
            if length - padding > self._hard_limit:
                raise past_the_limit(request.model, request.prompt_length - padding, depth + 1)
        try:
            yield
        except (IndexError, RuntimeError) as error:
            if length <= (position_limit(request.model) or length) or "memory" in str(error):
                raise
            raise past_the_limit(request.model, request.prompt_length, depth + 1) from error
