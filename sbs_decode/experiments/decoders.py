"""Many decoders in one search, so that a prefix which several of them reach is run through the model once."""

from collections.abc import Callable, Sequence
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
    searches, scratch = [*decoders] * len(noise_keys), torch.empty(0)

    def policy(beam: Nodes, next_tokens: NextTokens) -> Step:
        nonlocal scratch  # kept, since a CPU takes longer to map fresh pages than to fill them
        next_tokens = _reshaped(next_tokens, searches, scratch)
        rows, scratch = next_tokens.rows, next_tokens.logits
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


def _reshaped(next_tokens: NextTokens, searches: Sequence[Decoder], scratch: Tensor) -> NextTokens:
    """Each search's own distributions, with one row for each distinct temperature, cut and prefix."""
    own = [(each.temperature, CUTS.get(each.method), each.cutoff) for each in searches]
    shapes, rows, count = [*dict.fromkeys(own)], next_tokens.rows.clone(), len(next_tokens.logits)
    pairs, is_open = rows + count * rows.new_tensor([*map(shapes.index, own)])[:, None], rows >= 0
    pairs, rows[is_open] = pairs[is_open].unique(return_inverse=True)
    source = next_tokens.logits.to(torch.promote_types(next_tokens.logits.dtype, torch.float32))
    logits = torch.index_select(
        source, 0, (pairs % count).to(source.device), out=scratch.resize_(0).to(source)
    )
    parts = logits.split((pairs // count).bincount(minlength=len(shapes)).tolist())
    for part, (temperature, cut, cutoff) in zip(parts, shapes, strict=True):
        part.div_(temperature)
        if cut and len(part):
            part.copy_(cut(part, cutoff))
    return NextTokens(logits, rows, 1.0, next_tokens.depth, next_tokens.blocks)
