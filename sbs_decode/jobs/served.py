"""A model behind a vLLM server, with its tokenizer: lines of text in, lines of text out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from sbs_decode.jobs.model import TextModel, line_seed
from sbs_decode.samples import Samples
from sbs_decode.strategies.rounds.batch import DEFAULT_CONCURRENCY
from sbs_decode.text.languages import Languages
from sbs_decode.text.prompts import Prompt
from sbs_decode.vllm.engine import VLLM
from sbs_decode.vllm.sampling import new_batch
from sbs_decode.vllm.settings import settings_in_force


class ServedModel(TextModel):
    """It has no batches: each line goes at its own pace."""

    model: VLLM

    @classmethod
    def connect(cls, url: str, name: str, checkpoint: str | None, concurrency: int | None) -> ServedModel:
        engine = VLLM(url, model=name, checkpoint=checkpoint, concurrency=concurrency or DEFAULT_CONCURRENCY)
        return cls(engine, engine.tokenizer, Languages())

    @property
    def is_encoder_decoder(self) -> bool:
        return False

    @cached_property
    def max_positions(self) -> int:
        return self.model.backend.max_length

    def _check_settings(self, settings: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        settings_in_force(self.model, given)

    def sample_each(
        self, prompts: Sequence[Prompt], report: Callable[[Prompt, Samples], None], seed: int, **settings: Any
    ) -> None:
        """Call `report` with each line as soon as it is done."""
        if prompts:
            seeds = [line_seed(seed, prompt.line, prompt.ids) for prompt in prompts]
            batch = new_batch(self.model, [prompt.ids for prompt in prompts], seed=seeds, **settings)
            batch.run_each(lambda index, samples: report(prompts[index], samples))
