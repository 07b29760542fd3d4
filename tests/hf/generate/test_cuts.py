"""Top-p and min-p keep the tokens that transformers' own keep."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopPLogitsWarper

from sbs_decode.hf.generate import cuts


@settings(max_examples=150)
@given(
    vocab_size=st.sampled_from([1, 2, 7, 300]),
    spread=st.sampled_from([0.1, 2.0, 30.0]),
    share=st.sampled_from([0.0, 0.013, 0.51, 0.93, 0.9999]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    seed=st.integers(0, 10**6),
)
def test_the_same_tokens_are_kept(vocab_size, spread, share, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    scores = (10 + spread * torch.randn(4, vocab_size, generator=generator)).to(dtype).float()
    scores[0, 1::2] = -math.inf
    given_scores = scores.clone()
    # Which of the tokens that tie at the cut transformers keeps is up to an unstable sort.
    ours, stock = cuts.top_p(scores, share), TopPLogitsWarper(share)(None, scores)
    assert torch.equal(ours.sort().values, stock.sort().values)
    assert ((ours == scores) | ours.isneginf()).all()
    assert torch.equal(cuts.min_p(scores, share), MinPLogitsWarper(share)(None, scores))
    assert torch.equal(scores, given_scores)


@pytest.mark.parametrize("cut", [cuts.top_p, cuts.min_p])
@pytest.mark.parametrize("rows", [[0, 1], [0, 1, 2]])
def test_a_row_without_a_distribution_stays_as_it_is(cut, rows):
    scores = torch.tensor([[0, math.nan], [-math.inf, -math.inf], [0, 9]])[rows]
    torch.testing.assert_close(cut(scores, 0.5)[:2], scores[:2], equal_nan=True)


def test_top_p_sorts_only_the_likely_tokens():
    scores = torch.zeros(3, 5000).index_fill(1, torch.arange(4), 30)
    with torch.profiler.profile(record_shapes=True) as profiler:
        cuts.top_p(scores, 0.9)
    sorts = [event.input_shapes[0] for event in profiler.events() if event.name == "aten::sort"]
    assert {math.prod(shape) for shape in sorts} == {12}
