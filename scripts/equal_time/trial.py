"""What the studies share: the two ways to draw, and calls that take turns on one batch."""

import gc
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import sbs_decode
from sbs_decode.search.beam import beam_search, select
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.noise import first_child_keys
from sbs_decode.search.step import Step

LOW, USUAL = TEMPERATURES = 0.3, 1.0
DISTINCT, CONTROLLED, ORDINARY = "distinct", "controlled", "ordinary"


@dataclass(frozen=True)
class Study:
    run: Callable[["Trial"], dict[tuple[str, int], dict[str, float]]]
    """The measures of each arm and size, as means over the batch."""
    model: str
    batches: int
    batch_size: int
    ladders: dict[float, tuple[int, ...]]
    """For each temperature, numbers of ordinary draws whose times enclose that of a distinct sample."""
    k: int = 8
    rounds: int = 1
    """How often each call is timed."""
    repeats: int = 0
    """Further distinct samples, which only measure the error and are not timed."""


def independent_draws(beam, next_tokens):
    """Each slot is a stochastic beam of width one. At the start, only the first holds a prefix."""
    rows, k = next_tokens.rows, next_tokens.rows.shape[1]
    if next_tokens.depth:
        parents, apart = torch.arange(k).expand_as(rows), Nodes(*(field.reshape(-1, 1) for field in beam))
    else:
        parents, apart = torch.zeros_like(rows), Nodes.roots(first_child_keys(beam.noise_keys[:, 0], k), 1)
    step = select(apart, next_tokens.for_rows(rows.gather(1, parents).view(-1, 1)))
    return Step(Nodes(*(field.view_as(rows) for field in step.nodes)), parents, step.tokens.view_as(rows))


def ordinary_search(engine, noise_keys, k):
    """Independent draws that share the passes of equal prefixes, as under `repeats`, but in one sample."""
    return sbs_decode.Samples.from_tree(beam_search(engine, noise_keys, k, independent_draws))


def covered(samples):
    """The probability that a distinct sample holds, on average."""
    return samples.log_probs.exp().sum(1).mean().item()


class Trial:
    """One batch of a study at one temperature."""

    def __init__(self, study: Study, model, tokenizer, items: list[Any], temperature: float, seed: str):
        self.study, self.model, self.tokenizer, self.items = study, model, tokenizer, items
        self.temperature, self.rng = temperature, random.Random(seed)
        self.seconds = defaultdict(float)

    def rows(self):
        """Run the study: a dict for each arm and size, with its time and its measures."""
        return [
            {"temperature": self.temperature, "arm": arm, "size": size, "seconds": self.seconds[arm, size]}
            | measures
            for (arm, size), measures in self.study.run(self).items()
        ]

    def draw(self, arm, size, *inputs, **settings):
        """A sample with fresh noise, and its texts."""
        samples = sbs_decode.sample(
            self.model,
            *inputs,
            k=size,
            seed=self.rng.getrandbits(63),
            strategy=ordinary_search if arm == ORDINARY else "stochastic_beam",
            temperature=self.temperature,
            tokenizer=self.tokenizer,
            **settings,
        )
        return samples, samples.texts(self.tokenizer)

    def take_turns(self, call, arms=(DISTINCT,)):
        """Time `call(arm, size)` for these arms and the ladder, in a random order, and yield each result."""
        cases = [(arm, self.study.k) for arm in arms]
        cases += [(ORDINARY, size) for size in self.study.ladders[self.temperature]]
        for _ in range(self.study.rounds):
            for case in self.rng.sample(cases, len(cases)):
                gc.collect()
                start = time.process_time()
                result = call(*case)
                self.seconds[case] += (time.process_time() - start) / self.study.rounds
                yield case, result
