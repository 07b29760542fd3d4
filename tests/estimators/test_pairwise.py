import unicodedata

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st

from sbs_decode.estimators import pairwise

TEXTS = st.lists(st.text("ab c\té橋", max_size=16), min_size=1, max_size=5)


def assert_equals_sacrebleu(candidates, references):
    expected = [[sacrebleu.sentence_chrf(c, [r]).score for r in references] for c in candidates]
    torch.testing.assert_close(
        pairwise.pairwise_chrf(candidates, references), torch.tensor(expected, dtype=float)
    )


@given(TEXTS, TEXTS)
def test_every_pair_has_sacrebleus_score(candidates, references):
    assert_equals_sacrebleu(candidates, candidates + references)


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "b", "B", "c,", "\n"]), max_size=9).map(" ".join),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(["13a", "char"]),
)
def test_every_pair_has_sacrebleus_bleu(texts, tokenize):
    expected = [
        [sacrebleu.sentence_bleu(c, [r], tokenize=tokenize).score for r in texts]
        for c in texts[1:] + texts[:1]
    ]
    torch.testing.assert_close(
        pairwise.pairwise_bleu(texts[1:] + texts[:1], texts, tokenize), torch.tensor(expected, dtype=float)
    )


def test_long_texts_are_counted_in_several_products():
    numbers = [" ".join(map(str, range(start, start + 1500))) for start in (0, 100, 900)]
    assert_equals_sacrebleu(numbers, numbers[:2])


def test_accents_match_however_they_are_stored():
    assert pairwise.pairwise_chrf(["été"], [unicodedata.normalize("NFD", "été")]).item() == pytest.approx(100)
