"""Expanding a beam's slots in any order draws the same sample."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import (
    EOS,
    assert_follows,
    drawn,
    markov_distribution,
    markov_model,
    ordered_pair_distribution,
    random_logits,
)

from sbs_decode import stochastic_beam_search
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.noise import root_keys
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.strategies.staggered import due, select_running


def search_in_order(logits, max_length, keys, k, choose, temperature=1.0):
    """The sequences, last beam, κ, unsampled mass and count of rows, if `choose` says which slots run."""
    beam, pruned, count = Nodes.roots(keys, k), [], 0
    prefixes = [[()] * k for _ in beam.keys]
    while True:
        is_open = torch.tensor(
            [[len(each) < max_length and each[-1:] != (EOS,) for each in row] for row in prefixes]
        ) & (beam.log_probs > -math.inf)
        if not is_open.any():
            break
        slots = choose(beam, is_open)
        last = [(-1, *prefixes[slot // k][slot % k])[-1] for slot in slots.tolist()]
        rows = torch.full_like(beam.keys, -1).put(slots, torch.arange(len(slots)))
        step = select_running(beam, NextTokens(logits[last], rows, temperature))
        grown = zip(
            *(each.tolist() for each in (step.parents, step.tokens, rows.gather(1, step.parents))),
            strict=True,
        )
        prefixes = [
            [old[parent] + (token,) * (row >= 0) for parent, token, row in zip(*new, strict=True)]
            for old, new in zip(prefixes, grown, strict=True)
        ]
        beam, pruned, count = step.nodes, [*pruned, *step.pruned], count + len(slots)
    sequences = [row[:size] for row, size in zip(prefixes, (beam.log_probs > -math.inf).sum(1), strict=True)]
    log_probs, gumbels = (torch.cat([each[field] for each in pruned], 1) for field in (0, 1))
    return sequences, beam, gumbels.amax(1), log_probs.logsumexp(1), count


def at_random(share, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def choose(beam, is_open):
        slots = is_open.flatten().nonzero()[:, 0]
        return slots[torch.randperm(len(slots), generator=generator)[: math.ceil(share * len(slots))]]

    return choose


@given(
    vocab_size=st.integers(2, 30),
    max_length=st.integers(1, 6),
    k=st.integers(1, 12),
    temperature=st.sampled_from([0.01, 0.3, 1.0, 5.0]),
    share=st.sampled_from([0.2, 0.6, 1.0]),
    seed=st.integers(0, 1000),
)
def test_any_order_gives_the_plain_search(vocab_size, max_length, k, temperature, share, seed):
    logits = random_logits(vocab_size, seed)
    logits[:, 2::3] = -math.inf
    plain = stochastic_beam_search(markov_model(logits, max_length, 3, temperature), k, seed)
    sequences, beam, threshold, unsampled, _ = search_in_order(
        logits, max_length, root_keys(seed, 3), k, at_random(share, seed), temperature
    )
    assert sequences == drawn(plain)
    torch.testing.assert_close(
        (beam.log_probs, beam.gumbels, threshold, unsampled),
        (plain.log_probs, plain.gumbels, plain.threshold, plain.log_unsampled_mass),
    )


def test_ordered_pairs_follow_enumeration():
    logits = random_logits(3)
    sequences, *_ = search_in_order(logits, 3, root_keys(0, 6000), 3, at_random(0.5))
    assert_follows(
        [tuple(row[:2]) for row in sequences], ordered_pair_distribution(markov_distribution(logits, 3))
    )


def test_the_schedule_saves_rows_when_sequences_branch_late():
    logits, keys = random_logits(30), root_keys(0, 1)
    logits[:, EOS] = -math.inf
    *_, rows = search_in_order(logits, 30, keys, 200, lambda *beam: due(*beam, 4, 200), 0.05)
    *_, all_rows = search_in_order(logits, 30, keys, 200, at_random(1.0), 0.05)
    assert rows < 0.85 * all_rows


def test_nothing_waits_once_the_prefixes_are_too_light_to_hold_further_draws():
    gumbels = -torch.arange(50.0)[None] / 10
    beam = Nodes(gumbels - 20, gumbels, torch.zeros(1, 50, dtype=torch.long))
    is_open = torch.arange(50)[None] % 5 > 0
    assert due(beam, is_open, 1, 50).tolist() == is_open.nonzero()[:, 1].tolist()
    assert len(due(beam, is_open, 1, 7)) == 7
