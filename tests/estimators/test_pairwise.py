import unicodedata

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st

from sbs_decode.estimators import pairwise

TEXTS = st.lists(st.text("ab c\té橋", max_size=16), min_size=1, max_size=5)


def assert_equals_sacrebleu(texts):
    expected = [[sacrebleu.sentence_chrf(c, [r]).score for r in texts] for c in texts]
    torch.testing.assert_close(pairwise.pairwise_chrf(texts), torch.tensor(expected, dtype=float))


@given(TEXTS)
def test_every_pair_has_sacrebleus_score(texts):
    assert_equals_sacrebleu(texts)


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "b", "B", "c,", "\n"]), max_size=9).map(" ".join),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(["13a", "char"]),
)
def test_every_pair_has_sacrebleus_bleu(texts, tokenize):
    expected = [[sacrebleu.sentence_bleu(c, [r], tokenize=tokenize).score for r in texts] for c in texts]
    torch.testing.assert_close(pairwise.pairwise_bleu(texts, tokenize), torch.tensor(expected, dtype=float))


def test_long_texts_are_counted_in_several_products():
    numbers = [" ".join(map(str, range(start, start + 1500))) for start in (0, 100, 900)]
    assert_equals_sacrebleu(numbers)


def test_accents_match_however_they_are_stored():
    assert pairwise.pairwise_chrf(["été", unicodedata.normalize("NFD", "été")]).min() == pytest.approx(100)
