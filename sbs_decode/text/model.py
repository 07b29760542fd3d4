"""A model with its tokenizer: lines of text in, lines of text out."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sbs_decode.errors import InputError, UndefinedDistributionError
from sbs_decode.hf.engine.linear import optimize
from sbs_decode.hf.sampling import sample
from sbs_decode.samples import Samples
from sbs_decode.text.loading import load_pretrained

DEFAULT_MAX_NEW_TOKENS = 512
MAX_LINE_CHARACTERS = 1_000_000
_MAX_PARAMETERS_TO_COPY = 500_000_000  # `optimize` doubles the memory that the weights take
_ROWS_PER_BATCH = 160
_BATCHES_PER_WINDOW = 8


class Prompt(NamedTuple):
    line: int
    """Its place in the input, counted from 1."""
    ids: list[int]


@dataclass(frozen=True)
class TextModel:
    """An encoder-decoder or decoder-only model that reads and writes text."""

    model: Any
    tokenizer: Any

    @classmethod
    def load(cls, name_or_folder: str, device: Any = None, dtype: Any = None) -> TextModel:
        """Load onto the GPU if there is one: there in the checkpoint's dtype, on a CPU in float32."""
        model, tokenizer = load_pretrained(name_or_folder, device, dtype)
        if model.num_parameters() <= _MAX_PARAMETERS_TO_COPY:
            optimize(model)
        return cls(model, tokenizer)

    @cached_property
    def max_positions(self) -> int:
        """The most tokens that the encoder or the decoder can hold."""
        config = self.model.config.get_text_config()
        stated = getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", None)
        return int(stated if stated and stated > 0 else self.tokenizer.model_max_length)

    def output_limit(self, max_new_tokens: int | None = None) -> int:
        """`max_new_tokens` once checked, or the default, which depends on the model alone."""
        is_seq2seq = self.model.config.is_encoder_decoder
        if max_new_tokens is None:
            return min(DEFAULT_MAX_NEW_TOKENS, self.max_positions if is_seq2seq else self.max_positions // 2)
        if max_new_tokens > (most := self.max_positions if is_seq2seq else self.max_positions - 1):
            raise InputError(f"`max_new_tokens` is {max_new_tokens}, and the model allows {most}")
        return max_new_tokens

    def encode(
        self,
        texts: Sequence[str],
        prefix: str = "",
        chat: bool = False,
        max_new_tokens: int | None = None,
        lines: Iterable[int] | None = None,
    ) -> list[Prompt]:
        """A prompt for each text that is not blank. A text that is too long is an error.

        `chat` wraps each as a user's message. `lines` are the texts' line numbers, by default 1, 2, ...
        """
        if chat and not self.tokenizer.chat_template:
            raise InputError("`chat` needs a model with a chat template, and this one has none")
        max_new_tokens = self.output_limit(max_new_tokens)
        prompts = []
        for line, text in zip(range(1, len(texts) + 1) if lines is None else lines, texts, strict=True):
            if len(text) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"line {line} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
            if text.strip():
                prompts.append(Prompt(line, self._tokenize(prefix + text, chat)))
                self._check_fits(prompts[-1], max_new_tokens)
        return prompts

    def inputs(self, batch: Sequence[Prompt]) -> dict[str, Any]:
        """The batch as arguments of `generate`, padded on the side that the model needs."""
        side = "right" if self.model.config.is_encoder_decoder else "left"
        rows = [torch.tensor(prompt.ids) for prompt in batch]

        def pad(rows: list[Tensor], value: int) -> Tensor:
            return pad_sequence(rows, True, value, side).to(self.model.device)

        return {
            "input_ids": pad(rows, self.tokenizer.pad_token_id or 0),
            "attention_mask": pad([torch.ones_like(row) for row in rows], 0),
        }

    def sample(
        self, batch: Sequence[Prompt], k: int, seed: int, max_new_tokens: int | None = None, **settings: Any
    ) -> Samples:
        """`sbs_decode.sample`, with each line's own seed, so that the batch does not affect the result."""
        with naming_lines(batch):
            return sample(
                self.model,
                k=k,
                seed=[line_seed(seed, prompt.line) for prompt in batch],
                max_new_tokens=self.output_limit(max_new_tokens),
                **self.inputs(batch) | settings,
            )

    def decode(self, samples: Samples) -> list[list[str]]:
        """For each input, the generated text of its valid rows, which are its first rows."""
        counts = samples.valid.sum(1).tolist()
        return [texts[:count] for texts, count in zip(samples.texts(self.tokenizer), counts, strict=True)]

    def _tokenize(self, text: str, chat: bool) -> list[int]:
        if chat:
            messages = [{"role": "user", "content": text}]
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text, add_special_tokens=not chat, verbose=False)

    def _check_fits(self, prompt: Prompt, max_new_tokens: int) -> None:
        size = f"line {prompt.line} has {len(prompt.ids)} tokens"
        room = self.max_positions - len(prompt.ids)
        if room < 0 or not prompt.ids:
            raise InputError(f"{size}, and the model allows 1 to {self.max_positions}")
        if room < max_new_tokens and not self.model.config.is_encoder_decoder:
            raise InputError(
                f"{size}, which leaves {room} of the model's {self.max_positions} for the output: "
                f"shorten it, or lower `max_new_tokens` from {max_new_tokens}"
            )


@contextmanager
def naming_lines(batch: Sequence[Prompt]) -> Iterator[None]:
    """Make an error name the input's line rather than its place in the batch."""
    try:
        yield
    except UndefinedDistributionError as error:
        raise InputError(f"line {batch[error.input_index].line} {error.detail}") from error


def line_seed(seed: int, line: int) -> int:
    """The seed of one line of a run, unrelated to that of any other line or run."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {line}".encode(), digest_size=8).digest()) >> 1


def batches(prompts: Sequence[Prompt], k: int, batch_size: int | None = None) -> list[list[Prompt]]:
    """Batches of similar lengths, roughly in input order. The larger k, the smaller the default size."""
    size = batch_size or max(1, _ROWS_PER_BATCH // k)
    window_size = size * _BATCHES_PER_WINDOW
    groups = []
    for start in range(0, len(prompts), window_size):
        window = sorted(prompts[start : start + window_size], key=lambda prompt: len(prompt.ids))
        groups += [window[first : first + size] for first in range(0, len(window), size)]
    return sorted(groups, key=min)
