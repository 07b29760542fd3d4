"""A text model as the experiments use it: with a length limit for each sentence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from random import Random
from typing import Any

import numpy as np
from torch import Tensor

from sbs_decode.experiments.config import Config
from sbs_decode.experiments.data import Sentence
from sbs_decode.hf.sampling import sample
from sbs_decode.jobs.model import Prompt, TextModel, naming_lines
from sbs_decode.samples import Samples
from sbs_decode.search.engine import Engine, Rules
from sbs_decode.search.prefixes import Trie
from sbs_decode.search.table import Array
from sbs_decode.strategies import Strategy
from sbs_decode.strategies.baselines import with_replacement


@dataclass
class _Limited:
    rules: Rules
    limits: Array

    def scores(self, trie: Trie, prefixes: Array, logits: Tensor) -> Tensor:
        return self.rules.scores(trie, prefixes, logits)

    def finished(self, trie: Trie, prefixes: Array) -> Array:
        return self.rules.finished(trie, prefixes) | (
            trie.lengths[prefixes] >= self.limits[trie.inputs[prefixes]]
        )


class Translator:
    def __init__(self, model: TextModel, sentences: Sequence[Sentence], config: Config) -> None:
        lines, sources, references = zip(*sentences, strict=True)
        self.text_model, self.sentences = model, dict(zip(lines, sentences, strict=True))
        self.prompts = model.encode(sources, config.prefix, lines=lines, chat=config.chat)
        targets = model.tokenizer(text_target=list(references), verbose=False).input_ids
        self._reference_lengths = dict(zip(lines, map(len, targets), strict=True))

    def sentence_fields(self, prompt: Prompt) -> dict[str, Any]:
        return self.sentences[prompt.line]._asdict() | {"length_limit": self.length_limit(prompt)}

    def length_limit(self, prompt: Prompt) -> int:
        """Room for a translation, but not for a model that repeats itself without end."""
        limit, reference = 2 * len(prompt.ids) + 10, self._reference_lengths[prompt.line]
        # Some scripts take several times as many tokens as the source's.
        return min(limit if reference <= limit else 2 * reference + 10, self.text_model.output_limit())

    def search(self, batch: Sequence[Prompt], strategy: Strategy, **settings: Any) -> Samples:
        """`sbs_decode.sample`, with each sentence cut off at its own limit, whatever shares its batch."""
        own_limits = [self.length_limit(prompt) for prompt in batch]

        def limited(engine: Engine, noise_keys: Tensor, k: int) -> Samples:
            return strategy(
                replace(engine, rules=_Limited(engine.rules, np.array(own_limits))), noise_keys, k
            )

        # Some checkpoints force an EOS at the last step, which one spare step keeps out of reach.
        steps = min(max(own_limits) + 1, self.text_model.output_limit())
        inputs = self.text_model.inputs(batch) | {"tokenizer": self.text_model.tokenizer}
        with naming_lines(batch):
            return sample(self.text_model.model, strategy=limited, max_new_tokens=steps, **inputs, **settings)

    def describe(self, samples: Samples) -> list[dict[str, list[Any]]]:
        """For each search, the text, log-probability and length of its valid rows.

        As is usual when translations are scored, the text holds no special token, not even <unk>.
        """

        @cache
        def text(ids: tuple[int, ...]) -> str:
            return self.text_model.tokenizer.decode(list(ids), skip_special_tokens=True)

        tokens, lengths = samples.tokens.tolist(), samples.lengths.tolist()
        return [
            {
                "outputs": [
                    text(tuple(tokens[search][row][: lengths[search][row]]))
                    for row, is_valid in enumerate(valid.tolist())
                    if is_valid
                ],
                "log_probs": samples.log_probs[search, valid].tolist(),
                "lengths": samples.lengths[search, valid].tolist(),
            }
            for search, valid in enumerate(samples.valid)
        ]


def ordinary_sample(rows: dict[str, list[Any]], k: int, seed: int | str) -> dict[str, list[Any]]:
    """The described rows of k independent draws, from those of a stochastic beam."""
    draws = with_replacement(rows["log_probs"], k, Random(seed))
    return {name: [values[draw] for draw in draws] for name, values in rows.items()}


def share_texts(searches: Sequence[dict[str, Any]]) -> list[str]:
    """The distinct texts of some searches, whose `outputs` become indices into them."""
    texts: dict[str, int] = {}
    for search in searches:
        search["outputs"] = [texts.setdefault(text, len(texts)) for text in search["outputs"]]
    return list(texts)
