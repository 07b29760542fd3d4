"""Many decoders in one search, so that a prefix which several of them reach is run through the model once."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import EpsilonLogitsWarper

from sbs_decode.hf.generate.cuts import top_p
from sbs_decode.samples import Samples
from sbs_decode.search.beam import beam_search, select
from sbs_decode.search.engine import Engine
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.step import Policy, Step
from sbs_decode.search.vocabulary import NextTokens
from sbs_decode.strategies.baselines import hamming_groups, likeliest_prefixes

CUTS: dict[str, Callable[[Any, float], Tensor]] = {
    "top_p": top_p,
    "epsilon": lambda logits, epsilon: EpsilonLogitsWarper(epsilon)(logits, logits),  # it reads no ids
}


class Decoder(NamedTuple):
    k: int
    method: str
    """`beam`, `diverse_beam` or `stochastic_beam`. One of the `CUTS` is a stochastic beam under that cut."""
    temperature: float = 1.0
    penalty: float = 0.0
    cutoff: float = 0.0


def decode_together(decoders: Sequence[Decoder], engine: Engine, noise_keys: Tensor, width: int) -> Samples:
    """A search per input and decoder, with empty slots after its own k. An input's searches share noise."""
    searches = [*decoders] * len(noise_keys)
    empty = cache(torch.empty)  # one buffer for all steps, since a CPU is slow to map fresh pages

    def policy(beam: Nodes, next_tokens: NextTokens) -> Step:
        logits = next_tokens.logits.to(torch.promote_types(next_tokens.logits.dtype, torch.float32))
        scratch = empty(len(searches) * width, logits.shape[1], dtype=logits.dtype, device=logits.device)
        logits, rows = _reshaped(logits, next_tokens.rows, searches, scratch)
        next_tokens = NextTokens(logits, rows, 1.0, next_tokens.depth, next_tokens.blocks)
        # Searches with the same policy take their step at once, and those that have ended take none.
        groups: dict[tuple[int, str], list[int]] = {}
        for search in (rows >= 0).any(1).nonzero()[:, 0].tolist():
            groups.setdefault(searches[search][:2], []).append(search)
        slots = torch.arange(width, device=rows.device).repeat(len(rows), 1)
        whole = Step(Nodes(*map(torch.clone, beam)), slots, torch.zeros_like(slots))
        for (k, method), members in groups.items():
            penalties = beam.log_probs.new_tensor([searches[search].penalty for search in members])
            policies: dict[str, Policy] = {
                "beam": likeliest_prefixes,
                "diverse_beam": hamming_groups(penalties),
            }
            own = rows.new_tensor(members), slice(k)
            nodes = Nodes(*(field[own] for field in beam))
            step = policies.get(method, select)(nodes, next_tokens.for_rows(rows[own]))
            for field, part in zip((*whole.nodes, *whole[1:3]), (*step.nodes, *step[1:3]), strict=True):
                field[own] = part
        return whole

    return Samples.from_tree(beam_search(engine, noise_keys[:, :1].expand(-1, len(decoders)), width, policy))


def _reshaped(logits: Tensor, rows: Tensor, searches: list[Decoder], out: Tensor) -> tuple[Tensor, Tensor]:
    """Each search's logits, in one row per distinct temperature, cut and prefix, and each slot's row."""
    own = [(each.temperature, CUTS.get(each.method), each.cutoff) for each in searches]
    shapes, rows, count = [*dict.fromkeys(own)], rows.clone(), len(logits)
    pairs, is_open = rows + count * rows.new_tensor([*map(shapes.index, own)])[:, None], rows >= 0
    pairs, rows[is_open] = pairs[is_open].unique(return_inverse=True)
    logits = torch.index_select(logits, 0, (pairs % count).to(logits.device), out=out[: len(pairs)])
    parts = logits.split((pairs // count).bincount(minlength=len(shapes)).tolist())
    for part, (temperature, cut, cutoff) in zip(parts, shapes, strict=True):
        part.div_(temperature)
        if cut and len(part):
            part.copy_(cut(part, cutoff))
    return logits, rows
