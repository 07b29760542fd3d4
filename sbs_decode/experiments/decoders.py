"""Many decoders in one search, so that a prefix which several of them reach is run through the model once."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sbs_decode.core.beam import Beam, Choice, Draw
from sbs_decode.core.noise import Seed, root_keys
from sbs_decode.core.prefixes import SequenceModel
from sbs_decode.core.search import LargestGumbels, Rule, search
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.errors import InputError
from sbs_decode.strategies.baselines import HammingGroups, IndependentDraws, likeliest_prefixes


class Decoder(NamedTuple):
    method: str
    """`beam`, `sampling`, `stochastic_beam` or `diverse_beam`."""
    k: int
    temperature: float = 1.0
    penalty: float = 0.0

    def rule(self, model: SequenceModel, seed: Seed) -> Rule:
        match self.method:
            case "beam":
                return likeliest_prefixes
            case "diverse_beam":
                return HammingGroups(self.penalty)
            case "sampling":
                return IndependentDraws(root_keys(seed, model.batch_size, self.k).to(model.device))
            case "stochastic_beam":
                return LargestGumbels(root_keys(seed, model.batch_size).to(model.device), self.k)
        raise InputError(f"unknown method {self.method!r}")


def decode_together(model: SequenceModel, decoders: Sequence[Decoder], seed: Seed) -> Draw:
    """For each input, one search per decoder, with empty places after its own k."""
    rules = [decoder.rule(model, seed) for decoder in decoders]
    width, count = max(decoder.k for decoder in decoders), len(decoders)

    def choose(beam: Beam, next_tokens: NextTokens) -> Choice:
        rows = beam.rows.unflatten(0, (-1, count))
        choices = {}
        for temperature in {decoder.temperature for decoder in decoders}:
            members = [i for i, decoder in enumerate(decoders) if decoder.temperature == temperature]
            tempered, renumbered = _tempered(next_tokens, rows[:, members], temperature)
            for i, own_rows in zip(members, renumbered.unbind(1), strict=True):
                k = decoders[i].k
                own_beam = replace(beam, rows=own_rows[:, :k], log_probs=beam.log_probs[i::count, :k])
                choices[i] = _widen(rules[i](own_beam, tempered), width)
        fields = zip(*(choices[i] for i in range(count)), strict=True)
        return Choice(*(torch.stack(field, 1).flatten(0, 1) for field in fields))

    return search(Beam.start(model, width, count), choose)


def _tempered(
    next_tokens: NextTokens, rows: torch.Tensor, temperature: float
) -> tuple[NextTokens, torch.Tensor]:
    """The distributions after `rows` alone at another temperature, and the numbers of `rows` in them."""
    if temperature == next_tokens.temperature:
        return next_tokens, rows
    used, renumbered = rows.clamp(min=0).unique(return_inverse=True)
    logits = next_tokens.logits.index_select(0, used.to(next_tokens.logits.device))
    return NextTokens(logits, temperature, next_tokens.device), renumbered.masked_fill(rows < 0, -1)


def _widen(choice: Choice, width: int) -> Choice:
    padding = (0, width - choice.parents.shape[1])
    return Choice(
        F.pad(choice.parents, padding),
        F.pad(choice.tokens, padding),
        F.pad(choice.log_probs, padding, value=-math.inf),
    )
