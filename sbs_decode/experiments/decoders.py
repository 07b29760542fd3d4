"""Many decoders in one search, so that a prefix which several of them reach is run through the model once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.samples import Samples
from sbs_decode.search.beam import beam_search, select
from sbs_decode.search.engine import Engine
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.noise import root_keys
from sbs_decode.search.step import Policy, Step
from sbs_decode.search.vocabulary import NextTokens
from sbs_decode.strategies.baselines import hamming_groups, independent_draws, likeliest_prefixes


class Decoder(NamedTuple):
    method: str
    """`beam`, `sampling`, `stochastic_beam` or `diverse_beam`."""
    k: int
    temperature: float = 1.0
    penalty: float = 0.0

    def policy(self, seeds: Sequence[int], repeats: int = 1) -> Policy:
        match self.method:
            case "beam":
                return likeliest_prefixes
            case "diverse_beam":
                return hamming_groups(self.penalty)
            case "sampling":
                return independent_draws(root_keys(seeds, len(seeds), repeats * self.k))
            case "stochastic_beam":
                return select
        raise InputError(f"unknown method {self.method!r}")


def decode_together(engine: Engine, decoders: Sequence[Decoder], seeds: Sequence[int]) -> Samples:
    """For each input and its seed, one search per decoder, with empty slots after the decoder's own k."""
    policies = [decoder.policy(seeds) for decoder in decoders]
    width, count = max(decoder.k for decoder in decoders), len(decoders)

    def policy(beam: Nodes, next_tokens: NextTokens) -> Step:
        rows = next_tokens.rows.unflatten(0, (-1, count))
        steps = {}
        for temperature in {decoder.temperature for decoder in decoders}:
            members = [i for i, decoder in enumerate(decoders) if decoder.temperature == temperature]
            tempered = _tempered(next_tokens, rows[:, members], temperature)
            for i, own_rows in zip(members, tempered.rows.unbind(1), strict=True):
                k = decoders[i].k
                own_beam = Nodes(*(field[i::count, :k] for field in beam))
                step = policies[i](own_beam, tempered.for_rows(own_rows[:, :k]))
                steps[i] = [_widened(field, width) for field in (*step.nodes, step.parents, step.tokens)]
        fields = zip(*(steps[i] for i in range(count)), strict=True)
        *nodes, parents, tokens = (torch.stack(field, 1).flatten(0, 1) for field in fields)
        return Step(Nodes(*nodes), parents, tokens)

    noise_keys = root_keys(seeds, len(seeds)).expand(-1, count)
    return Samples.from_tree(beam_search(engine, noise_keys, width, policy))


def _tempered(next_tokens: NextTokens, rows: Tensor, temperature: float) -> NextTokens:
    """The distributions after `rows` alone, at another temperature."""
    if temperature == next_tokens.temperature:
        return next_tokens.for_rows(rows)
    used, renumbered = rows.clamp(min=0).unique(return_inverse=True)
    logits = next_tokens.logits.index_select(0, used.to(next_tokens.logits.device))
    renumbered = renumbered.masked_fill(rows < 0, -1)
    return NextTokens(logits, renumbered, temperature, next_tokens.depth, next_tokens.blocks)


def _widened(field: Tensor, width: int) -> Tensor:
    return F.pad(field, (0, width - field.shape[1]), value=-math.inf if field.is_floating_point() else 0)
