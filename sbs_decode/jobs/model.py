"""A model with its tokenizer: lines of text in, lines of text out."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat
from typing import Any

from transformers import StopStringCriteria

from sbs_decode.errors import FailedInputError, InputError
from sbs_decode.hf.engine.linear import pack_weights
from sbs_decode.hf.generate.prompts import padded
from sbs_decode.hf.limits import default_max_new_tokens, position_limit
from sbs_decode.hf.sampling import sample
from sbs_decode.jobs.loading import load_pretrained
from sbs_decode.jobs.settings import MINIMA, settle
from sbs_decode.samples import Samples
from sbs_decode.text.languages import Languages, set_languages
from sbs_decode.text.prompts import Content, Prompt, Prompter, turn_ends

_MAX_PARAMETERS_TO_COPY = 500_000_000  # packing doubles the memory that the weights take
_ROWS_PER_BATCH = 160
_PROMPT_TOKENS_PER_BATCH = 8192  # with padding; attention over them takes memory by their square
_BATCHES_PER_WINDOW = 8


@dataclass(frozen=True)
class TextModel:
    """An encoder-decoder or decoder-only model that reads and writes text."""

    model: Any
    tokenizer: Any
    languages: Languages

    @classmethod
    def load(
        cls,
        name_or_folder: str,
        device: Any = None,
        dtype: Any = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
    ) -> TextModel:
        """Load onto the GPU if there is one: there in the checkpoint's dtype, on a CPU in float32.

        A multilingual model needs the languages, and any other ignores them.
        """
        model, tokenizer = load_pretrained(name_or_folder, device, dtype)
        languages = set_languages(model, tokenizer, source_lang, target_lang)
        if model.num_parameters() <= _MAX_PARAMETERS_TO_COPY:
            pack_weights(model, for_few_rows=False)
        return cls(model, tokenizer, languages)

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.model.config.is_encoder_decoder)

    @cached_property
    def max_positions(self) -> int:
        """The most tokens that the encoder or the decoder can hold."""
        return position_limit(self.model) or int(self.tokenizer.model_max_length)

    def configure(self, given: Mapping[str, Any], is_chat: bool = False) -> dict[str, Any]:
        """Put the checkpoint's settings in force, with the `given` ones in their place, and return them."""
        ends = turn_ends(self.tokenizer) if is_chat else []
        settings = settle(self.model.generation_config, given, ends, self.is_encoder_decoder)
        self._check_settings(settings, given)
        return settings

    def output_limit(self, max_new_tokens: int | None = None) -> int:
        """`max_new_tokens` once checked, or the default, which depends on the model alone."""
        is_seq2seq = self.is_encoder_decoder
        if max_new_tokens is None:
            return default_max_new_tokens(self.max_positions, is_seq2seq)
        if max_new_tokens > (most := self.max_positions if is_seq2seq else self.max_positions - 1):
            raise InputError(f"`max_new_tokens` is {max_new_tokens}, and the model allows {most}")
        return max_new_tokens

    def encode(
        self,
        inputs: Sequence[Content],
        prefix: str = "",
        max_new_tokens: int | None = None,
        lines: Iterable[int] | None = None,
        template_arguments: Iterable[dict[str, Any] | None] | None = None,
        **prompting: Any,
    ) -> list[Prompt]:
        """A prompt for each input that is not blank. One that is too long is an error.

        `lines` are the inputs' line numbers, by default 1, 2, ... `prompting` goes to `Prompter`.
        """
        prompter = Prompter(self.tokenizer, self.languages, prefix, **prompting)
        max_new_tokens = self.output_limit(max_new_tokens)
        prompts = []
        for content, line, own in zip(
            inputs, lines or count(1), template_arguments or repeat(None), strict=False
        ):
            if not isinstance(content, str) or content.strip():
                prompts.append(prompter(line, content, own))
                self._check_fits(prompts[-1], max_new_tokens)
        return prompts

    def inputs(self, batch: Sequence[Prompt]) -> dict[str, Any]:
        """The batch as arguments of `generate`, padded on the side that the model needs."""
        return padded(self.model, self.tokenizer, [prompt.ids for prompt in batch])

    def sample(
        self, batch: Sequence[Prompt], k: int, seed: int, max_new_tokens: int | None = None, **settings: Any
    ) -> Samples:
        """`sbs_decode.sample`, with each line's own seed, so that the batch does not affect the result."""
        with naming_lines(batch):
            return sample(
                self.model,
                k=k,
                seed=[line_seed(seed, prompt.line, prompt.ids) for prompt in batch],
                max_new_tokens=self.output_limit(max_new_tokens),
                **self.inputs(batch) | settings,
            )

    def _check_settings(self, settings: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        stops = settings.get("stop_strings", [])
        for stop in stops if isinstance(stops, list) else [stops]:
            try:
                StopStringCriteria(self.tokenizer, str(stop))
            except ValueError as error:  # as with a line break for T5
                raise InputError(
                    f"the model has no tokens that spell {stop!r}, so it cannot stop there"
                ) from error
        if given.keys() - MINIMA:  # transformers checks values as it uses them
            try:
                with warnings.catch_warnings(action="ignore"):
                    self.sample([Prompt(0, [0])], 1, 0, max_new_tokens=2, tokenizer=self.tokenizer)
            except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
                raise InputError(f"the model cannot run with {dict(given)}: {error}") from error

    def _check_fits(self, prompt: Prompt, max_new_tokens: int) -> None:
        size = f"line {prompt.line} has {len(prompt.ids)} tokens"
        room = self.max_positions - len(prompt.ids)
        if room < 0 or not prompt.ids:
            raise InputError(f"{size}, and the model allows 1 to {self.max_positions}")
        if room < max_new_tokens and not self.is_encoder_decoder:
            raise InputError(
                f"{size}, which leaves {room} of the model's {self.max_positions} for the output: "
                f"shorten it, or lower `max_new_tokens` from {max_new_tokens}"
            )


@contextmanager
def naming_lines(batch: Sequence[Prompt]) -> Iterator[None]:
    """Make an error name the input's line rather than its place in the batch."""
    try:
        yield
    except FailedInputError as error:
        raise InputError(f"line {batch[error.input_index].line} {error.detail}") from error


def line_seed(seed: int, line: int, ids: Sequence[int] = ()) -> int:
    """The seed of one line of a run. With the prompt's `ids`, it also differs between shards of a file."""
    key = " ".join(map(str, [seed, line, *ids]))
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) >> 1


def batches(
    prompts: Sequence[Prompt], k: int, batch_size: int | None = None, room: Callable[[int], int] | None = None
) -> list[list[Prompt]]:
    """Batches of similar lengths, roughly in input order.

    Without a `batch_size`, `room` says how many prompts of a length fit. Its default suits a CPU.
    """

    def size(prompt: Prompt) -> int:
        length = len(prompt.ids)
        fitting = room(length) if room else min(_ROWS_PER_BATCH // k, _PROMPT_TOKENS_PER_BATCH // length)
        return batch_size or max(1, fitting)

    groups: list[list[Prompt]] = []
    window_size = max(map(size, prompts), default=1) * _BATCHES_PER_WINDOW
    for start in range(0, len(prompts), window_size):
        window = sorted(prompts[start : start + window_size], key=lambda prompt: len(prompt.ids))
        for prompt in window:
            if prompt is window[0] or len(groups[-1]) >= size(prompt):
                groups.append([])
            groups[-1].append(prompt)
    return sorted(groups, key=min)
