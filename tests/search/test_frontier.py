"""The frontier, against every sequence's Gumbel from the same noise, and against enumeration."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_walks import WALKS, all_gumbels, engine_for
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
from sbs_decode.errors import ChangedModelError, UndefinedDistributionError
from sbs_decode.search import expansion, frontier
from sbs_decode.search.distinct import Selection
from sbs_decode.search.drafts import Drafts
from sbs_decode.search.noise import root_keys
from sbs_decode.search.prefixes import Trie
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.search.tree import Tree
from sbs_decode.strategies.distinct import tally_for
from sbs_decode.strategies.stochastic_beam import draw_keys, draw_rows, first_tree, stochastic_beam

CHAINS = {
    "walk": st.sampled_from(WALKS),
    "vocab_size": st.integers(2, 7),
    "max_length": st.integers(1, 3),
    "temperature": st.sampled_from([0.01, 0.3, 1.0]),
    "seed": st.integers(0, 10**6),
}


def chain(vocab_size, seed):
    logits = random_logits(vocab_size, seed)
    logits[:, 1:].masked_fill_(logits[:, 1:] < -1.5, -math.inf)
    return logits


def resumed(engine, keys, samples):
    return Tree.from_trail(engine, keys, samples.trail, int(samples.vocab_size[0]))


def assert_first_of(samples, search, gumbels, distribution, is_exact=True):
    """A search's rows are the first of `gumbels`, and it knows what comes after them."""
    rows, ranked = drawn(samples)[search], [*gumbels]
    assert rows == ranked[: len(rows)]
    valid = samples.valid[search]
    assert samples.gumbels[search, valid].tolist() == pytest.approx([gumbels[each] for each in rows])
    assert samples.token_log_probs[search, valid].sum(1).tolist() == pytest.approx(
        [*map(distribution.get, rows)]
    )
    assert samples.truncated[search, valid].tolist() == [each[-1] != EOS for each in rows]
    left = ranked[len(rows) :]
    expected = [gumbels[left[0]] if left else -math.inf, np.logaddexp.reduce([*map(distribution.get, left)])]
    found = [samples.threshold[search].item(), samples.log_unsampled_mass[search].item()]
    if is_exact:
        assert found == pytest.approx(expected)
    else:
        assert all(bound >= value - 1e-9 for bound, value in zip(found, expected, strict=True))


@settings(max_examples=80)
@given(**CHAINS, steps=st.lists(st.tuples(st.integers(1, 25), st.integers(0, 25)), min_size=1, max_size=3))
def test_it_finds_the_largest_gumbels_at_once_or_bit_by_bit(
    walk, vocab_size, max_length, temperature, seed, steps
):
    logits, keys = chain(vocab_size, seed), root_keys(seed, 1, repeats=2)
    distribution = markov_distribution(logits, max_length, temperature)
    oracles = [all_gumbels(logits, max_length, temperature, key) for key in keys[0]]
    engine, sizes = engine_for(walk, logits, max_length, 1, temperature), np.array([0, 1])
    tree = first_tree(engine, keys, steps[0][0])
    for step in steps:
        sizes += step
        samples = draw_rows(tree, sizes.tolist(), tolerance=1e-9)
        assert samples.valid.sum(1).tolist() == sizes.clip(max=len(distribution)).tolist()
        for search, gumbels in enumerate(oracles):
            assert_first_of(samples, search, gumbels, distribution)
        tree = resumed(engine, keys, samples)


class Hashed:
    """A constraint that forbids tokens and ends at random."""

    def __init__(self, seed, share):
        self.seed, self.share = seed, share

    def start(self, index):
        return ()

    def advance(self, state, token):
        return (*state, token)

    def allowed(self, states, vocab_size):
        return torch.tensor([[self.holds(*state, token) for token in range(vocab_size)] for state in states])

    def is_complete(self, state):
        return self.holds(*state, -1)

    def holds(self, *tokens):
        return hash((self.seed, *tokens)) % 101 < 101 * self.share

    def is_valid(self, tokens):
        return all(self.holds(*(*tokens, -1)[: end + 1]) for end in range(len(tokens) + 1))


@settings(max_examples=120)
@given(
    **CHAINS,
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=2),
    share=st.sampled_from([None, 0.6, 0.9]),
    key=st.sampled_from(["tokens", len, lambda text: text[-1], lambda text: "".join(sorted(text))]),
    accept=st.sampled_from([None, lambda _, text: "2" not in text]),
    few_children=st.sampled_from([0, 2, 32]),
)
def test_keys_and_conditions_skip_what_the_oracle_would(
    walk, vocab_size, max_length, temperature, seed, sizes, share, key, accept, few_children
):
    def spell(_, tokens):
        return "".join(map(str, tokens))

    logits, keys, constraint = chain(vocab_size, seed), root_keys(seed, 1), share and Hashed(seed, share)
    distribution = markov_distribution(logits, max_length, temperature)
    gumbels = all_gumbels(logits, max_length, temperature, keys)
    gumbels = {tokens: each for tokens, each in gumbels.items() if not share or constraint.is_valid(tokens)}
    texts = [text for tokens in gumbels if (text := spell(0, tokens)) and (not accept or accept(0, text))]
    in_order = [*dict.fromkeys(texts if key == "tokens" else map(key, texts))]
    engine, selection = (
        engine_for(walk, logits, max_length, 1, temperature, constraint),
        Selection(key, accept),
    )
    selection = replace(selection, max_draws=1000) if selection.reads_text else selection

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expansion, "_FEW_CHILDREN", few_children)
        patch.setattr(frontier, "_SPARE_ENTRIES", seed % 2)
        tree, draws = first_tree(engine, keys, 1), None
        for k in np.cumsum(sizes).tolist():
            tally = tally_for(selection, spell, [k], 1, bool(share), draws)
            if not gumbels:
                with pytest.raises(UndefinedDistributionError, match="no valid output"):
                    draw_keys(tree, tally)
                return
            draws = draw_keys(tree, tally, tolerance=1e-9)
            assert_first_of(draws, 0, gumbels, distribution, is_exact=not share)
            found = [spell(0, tokens) for tokens in drawn(draws.by_key())[0]]
            assert (found if key == "tokens" else [*map(key, found)]) == in_order[:k]
            tree = resumed(engine, keys, draws)


@pytest.mark.parametrize("walk", ["waiting and drafts", "at random"])
def test_ordered_pairs_follow_enumeration(walk):
    logits = random_logits(3)
    samples = stochastic_beam(engine_for(walk, logits, 3), root_keys(0, 1, 6000), 3)
    pairs = ordered_pair_distribution(markov_distribution(logits, 3))
    assert_follows([tuple(row[:2]) for row in drawn(samples)], pairs)


@given(
    walk=st.sampled_from(WALKS),
    vocab_size=st.integers(2, 40),
    max_length=st.sampled_from([6, 33, 70]),
    temperature=st.sampled_from([0.02, 0.3, 1.0]),
    k=st.sampled_from([1, 4, 40]),
    seed=st.integers(0, 1000),
)
@settings(max_examples=20)
def test_on_long_sequences_it_equals_the_beam(walk, vocab_size, max_length, temperature, k, seed):
    logits, keys = random_logits(vocab_size, seed), root_keys(seed, 3)
    engine = engine_for(walk, logits, max_length, 3, temperature)
    beam = stochastic_beam_search(markov_model(logits, max_length, 3, temperature), k + 2, seed)
    samples = draw_rows(resumed(engine, keys, stochastic_beam(engine, keys, k)), [k + 2] * 3)
    for name in beam.keys() - {"trail", "settings"}:
        torch.testing.assert_close(samples[name], beam[name])


def endless(walk, temperature):
    logits = random_logits(30)
    logits[:, EOS] = -math.inf
    return engine_for(walk, logits, 30, temperature=temperature)


def rows_run(engine, call):
    engine.runner.passes.clear()
    call()
    return sum(map(len, engine.runner.passes))


@pytest.mark.parametrize(("temperature", "lowest", "highest"), [(0.05, 0, 0.85), (5.0, 0.95, 1)])
def test_prefixes_wait_only_while_others_may_push_them_out(temperature, lowest, highest):
    waiting, plain = (
        rows_run(engine, lambda engine=engine: stochastic_beam(engine, root_keys(0, 1), 200))
        for engine in (endless("waiting and drafts", temperature), endless("any depths", temperature))
    )
    assert lowest <= waiting / plain <= highest


def test_sequences_that_repeat_themselves_take_few_passes_and_stay_the_same():
    logits, keys = random_logits(12), root_keys(0, 2)
    logits[:, EOS] = -math.inf
    engine = engine_for("waiting and drafts", logits, 100, 2, temperature=0.05)
    samples = stochastic_beam(engine, keys, 3)
    beam = stochastic_beam_search(markov_model(logits, 100, 2, 0.05), 3, seed=0)
    assert len(engine.runner.passes) < 60
    assert drawn(samples) == drawn(beam)
    torch.testing.assert_close(samples.token_log_probs, beam.token_log_probs)


def test_going_on_runs_only_the_new_rows():
    engine, keys = endless("any depths", 1.0), root_keys(0, 1)
    samples = stochastic_beam(engine, keys, 100)
    assert rows_run(engine, lambda: draw_rows(resumed(engine, keys, samples), [102])) <= 2 * 30
    assert rows_run(engine, lambda: draw_rows(resumed(engine, keys, samples.head(5)), [100])) == 0


def test_a_model_with_a_row_per_prefix_goes_on_in_one_sweep():
    model, keys, rows = markov_model(random_logits(9), 12, 2, 0.3), root_keys(0, 2), []
    samples = stochastic_beam_search(model, 30, seed=0)
    counted = replace(model, step=lambda prefixes: rows.append(len(prefixes.inputs)) or model.step(prefixes))
    draw_rows(resumed(engine_of(counted), keys, samples), [33, 33])
    assert 0 < len(rows) <= 12
    assert max(rows) <= 6


def test_a_node_that_scores_otherwise_the_second_time_is_an_error():
    logits, keys = random_logits(5), root_keys(0, 1)
    samples = stochastic_beam(engine_for("sweeps", logits, 4), keys, 3)
    with pytest.raises(ChangedModelError):
        draw_rows(resumed(engine_for("sweeps", 1.1 * logits, 4), keys, samples), [9], tolerance=1e-3)


@given(st.integers(0, 1000), st.sampled_from([None, 0.8]))
@settings(max_examples=20)
def test_a_model_that_rounds_otherwise_in_each_pass_still_gives_distinct_rows_in_order(seed, share):
    engine = engine_for("any depths", random_logits(9, seed), 4, constraint=share and Hashed(seed, 0.9))
    generator, keys, draws = torch.Generator().manual_seed(seed), root_keys(seed, 1), None
    engine.rules.scores = lambda _, __, logits: logits + 0.2 * torch.randn(logits.shape, generator=generator)
    for k in (2, 5, 20, 60):
        before, tree = (
            draws and drawn(draws)[0],
            resumed(engine, keys, draws) if draws else Tree(engine, keys),
        )
        draws = draw_rows(tree, [k])
        assert len({*drawn(draws)[0]}) == k
        assert not before or drawn(draws)[0][: len(before)] == before
        assert (torch.cat([draws.gumbels[0], draws.threshold]).diff() <= 0).all()


@given(st.lists(st.lists(st.integers(0, 2), max_size=100), min_size=1, max_size=4))
def test_a_trie_gives_back_its_sequences(sequences):
    trie, ends = Trie(2), []
    for index, tokens in enumerate(sequences):
        ends.append([index % 2, *trie.chains([(index % 2, tokens)])][-1])
        node = np.array([index % 2])
        for token in tokens:
            node = trie.children(node, np.array([token]))
        assert node == ends[-1]
    assert trie.sequences(np.array(ends)) == [*map(tuple, sequences)]
    assert trie.inputs[ends].tolist() == [index % 2 for index in range(len(ends))]


def test_drafts_follow_the_longest_known_context():
    trie = Trie(2)
    drafts, path = Drafts(trie), trie.chains([(0, [5, 6, 7, 9, 6, 8])])
    drafts.learn(path[[0, 1, 2, 4, 5]])

    def guess(index, tokens, count):
        drafted = drafts.continuations(trie.chains([(index, tokens)])[-1:], count, 99, 10)
        return trie.tokens[drafted].tolist()

    assert guess(0, [5], 9) == [6, 7]
    assert guess(0, [4, 6], 9) == [8]
    assert guess(0, [5], 1) == [6]
    assert guess(1, [5], 9) == []


@pytest.mark.parametrize(("forced", "drafted"), [([3, 5], [3, 5, 6]), ([3, 10, 5], [3]), ([], [2])])
def test_forced_tokens_come_first_if_the_model_has_them(forced, drafted):
    trie = Trie(1)
    guide = SimpleNamespace(start=abs, advance=max, forced=lambda state: iter(forced))
    drafts = Drafts(trie, guide)
    drafts.learn(trie.chains([(0, [5, 6]), (0, [1, 2])])[[1, 3]])
    assert trie.tokens[drafts.continuations(trie.chains([(0, [1])]), 9, 99, 10)].tolist() == drafted
