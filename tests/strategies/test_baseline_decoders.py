import math
from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import (
    EOS,
    assert_follows,
    drawn,
    markov_distribution,
    markov_model,
    padded_batch,
    random_logits,
    tiny_llama,
    tiny_t5,
)

import sbs_decode
from sbs_decode.experiments.decoders import Decoder, decode_together
from sbs_decode.search.noise import root_keys
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.strategies.baselines import with_replacement

chains = st.builds(random_logits, vocab_size=st.integers(2, 40), seed=st.integers(0, 999))


def plain_beam_search(logits, k, max_length, temperature):
    table = (logits / temperature).log_softmax(-1).tolist()
    beam = [(0.0, ())]
    for _ in range(max_length):
        finished = [(score, tokens) for score, tokens in beam if tokens[-1:] == (EOS,)]
        children = [
            (score + log_prob, (*tokens, token))
            for score, tokens in beam
            if tokens[-1:] != (EOS,)
            for token, log_prob in enumerate(table[tokens[-1] if tokens else -1])
        ]
        beam = sorted(finished + children, reverse=True)[:k]
    return beam


def plain_diverse_beam_search(logits, k, max_length, penalty):
    table = logits.log_softmax(-1).tolist()
    groups = [()] * k
    for _ in range(max_length):
        taken = Counter()
        for group, tokens in enumerate(groups):
            if tokens[-1:] != (EOS,):
                log_probs = table[tokens[-1] if tokens else -1]
                token = max(range(len(log_probs)), key=lambda each: log_probs[each] - penalty * taken[each])
                taken[token] += 1
                groups[group] = (*tokens, token)
    return groups


def decode_chain(model, decoders, seed):
    seeds = range(seed, seed + model.batch_size) if isinstance(seed, int) else seed
    width = max(decoder.k for decoder in decoders)
    return decode_together(decoders, engine_of(model), root_keys(list(seeds), len(seeds)), width)


def decode_with(model, prompts, decoders, seeds=None, **settings):
    return sbs_decode.sample(
        model,
        **prompts,
        k=max(decoder.k for decoder in decoders),
        repeats=len(decoders),
        strategy=partial(decode_together, decoders),
        seed=seeds or 0,
        **settings,
    )


@given(chains, st.integers(1, 12), st.sampled_from([0.1, 0.7, 1.0]))
def test_beam_search_equals_the_plain_algorithm(logits, k, temperature):
    draw = decode_chain(markov_model(logits, 3), [Decoder(k, "beam", temperature)], 0)
    expected = plain_beam_search(logits, k, 3, temperature)
    # Sequences with the same transitions in another order tie, so the scores are compared.
    assert draw.log_probs[draw.valid].tolist() == pytest.approx([score for score, _ in expected])
    assert len(set(drawn(draw)[0])) == len(expected)


@given(chains, st.integers(1, 12), st.sampled_from([0.0, 0.3, 0.8, 5.0]))
def test_diverse_beam_search_equals_the_plain_algorithm(logits, k, penalty):
    draw = decode_chain(markov_model(logits, 5), [Decoder(k, "diverse_beam", penalty=penalty)], 0)
    assert drawn(draw) == [plain_diverse_beam_search(logits, k, 5, penalty)]
    table = logits.log_softmax(-1)
    unpenalised = [table[[-1, *tokens[:-1]], list(tokens)].sum().item() for tokens in drawn(draw)[0]]
    assert draw.log_probs[0].tolist() == pytest.approx(unpenalised)


def kept_by_top_p(probs, p):
    return (probs[:, None] * (probs[:, None] > probs)).sum(0) < p


@pytest.mark.parametrize(
    ("decoder", "is_kept"),
    [
        (Decoder(3, "stochastic_beam", 0.6), lambda probs: probs > 0),
        (Decoder(3, "top_p", cutoff=0.7), lambda probs: kept_by_top_p(probs, 0.7)),
        (Decoder(3, "epsilon", cutoff=0.2), lambda probs: probs >= 0.2),
    ],
    ids=["plain", "top_p", "epsilon"],
)
def test_draws_read_off_a_stochastic_beam_are_independent(decoder, is_kept):
    logits, random = random_logits(4, scale=0.6), Random(0)
    cut = torch.stack([row.masked_fill(~is_kept(row.softmax(0)), -math.inf) for row in logits])
    assert cut.isinf().any() == bool(decoder.cutoff)
    distribution = markov_distribution(cut, 2, decoder.temperature)
    p = {tokens: math.exp(log_prob) for tokens, log_prob in distribution.items() if log_prob > -math.inf}
    draw = decode_chain(markov_model(logits, 2, batch_size=6000), [decoder], 0)
    triples = [
        tuple(rows[place] for place in with_replacement(log_probs[: len(rows)], 3, random))
        for rows, log_probs in zip(drawn(draw), draw.log_probs.tolist(), strict=True)
    ]
    assert_follows(triples, {(a, b, c): p[a] * p[b] * p[c] for a in p for b in p for c in p})


@pytest.mark.parametrize("method", ["stochastic_beam", "diverse_beam"])
def test_the_first_rows_of_a_wide_search_are_the_narrow_search(method):
    decoders = [Decoder(k, method, 0.7, 0.4) for k in (3, 8)]
    narrow, wide = drawn(decode_chain(markov_model(random_logits(9), 6), decoders, 5))
    assert narrow == wide[:3]


def test_decoders_side_by_side_give_what_each_gives_alone_from_fewer_rows():
    chain, rows = markov_model(random_logits(11), 6, batch_size=2), []
    model = replace(chain, step=lambda prefixes: rows.append(len(prefixes.inputs)) or chain.step(prefixes))
    methods = ("beam", "top_p", "epsilon", "stochastic_beam", "diverse_beam")
    decoders = [
        Decoder(k, method, t, t, t / 2) for method in methods for k, t in [(2, 0.3), (5, 0.5), (5, 1.0)]
    ]
    together, shared_rows = drawn(decode_chain(model, decoders, [3, 4])), sum(rows)
    for place, decoder in enumerate(decoders):
        assert together[place :: len(decoders)] == drawn(decode_chain(model, [decoder], [3, 4]))
    assert shared_rows < (sum(rows) - shared_rows) / 2


def test_stochastic_beam_is_the_library_s_own():
    model = tiny_t5(vocab_size=12)
    inputs = padded_batch(model, [[3, 4, 5], [6]])
    ours = decode_with(model, inputs, [Decoder(4, "stochastic_beam", 0.5)], [7, 8], max_new_tokens=5)
    public = sbs_decode.sample(model, **inputs, k=4, seed=[7, 8], temperature=0.5, max_new_tokens=5)
    assert drawn(ours) == drawn(public)
    torch.testing.assert_close(ours.log_probs, public.log_probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("k", [2, 7])
def test_beam_search_equals_stock_generate_while_nothing_finishes(k):
    """Only stock `generate` refills the slot of a finished sequence, so here no token ends one."""
    model = tiny_llama(vocab_size=30, eos_token_id=None)
    inputs = padded_batch(model, [[3, 4, 5], [6], [9, 2]])
    ours = decode_with(model, inputs, [Decoder(k, "beam")], max_new_tokens=8)
    stock = model.generate(
        **inputs, num_beams=k, num_return_sequences=k, length_penalty=0.0, max_new_tokens=8
    )
    assert ours.sequences.tolist() == stock.tolist()


def test_beam_search_matches_stock_generate_on_translations(t5_small):
    model, tokenizer = t5_small
    texts = ["The train leaves at noon.", "She has never seen the sea, but she often dreams of it."]
    inputs = tokenizer(
        [f"translate English to French: {text}" for text in texts], padding=True, return_tensors="pt"
    )
    ours = decode_with(model, inputs, [Decoder(5, "beam")], max_new_tokens=40)
    stock = model.generate(
        **inputs,
        num_beams=5,
        num_return_sequences=5,
        length_penalty=0.0,
        max_new_tokens=40,
        output_scores=True,
        return_dict_in_generate=True,
    )
    assert tokenizer.batch_decode(ours.sequences, skip_special_tokens=True) == tokenizer.batch_decode(
        stock.sequences, skip_special_tokens=True
    )
    torch.testing.assert_close(ours.sequences_scores.float(), stock.sequences_scores, atol=1e-3, rtol=0)
