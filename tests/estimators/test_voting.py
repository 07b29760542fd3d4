import math

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_samples import Words, assert_unbiased, coverage, expectation, sample_of, text, toy_samples
from toys import markov_distribution, markov_model, random_logits

from sbs_decode import minimum_bayes_risk
from sbs_decode.search.noise import root_keys
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.strategies import STRATEGIES

LOGITS = random_logits(4)
DISTRIBUTION = markov_distribution(LOGITS, 3)


def whole(*probs):
    return sample_of(torch.tensor(probs, dtype=torch.float64).log(), torch.tensor(-math.inf))


def test_sequences_with_one_text_add_their_weights():
    samples = toy_samples(LOGITS, 3, k=len(DISTRIBUTION) + 2)
    texts = samples.texts(Words())
    distribution = {
        key: expectation(lambda tokens, key=key: text(tokens) == key, DISTRIBUTION)
        for key in map(text, DISTRIBUTION)
    }
    assert len(distribution) < len(DISTRIBUTION)
    [groups] = samples.group(texts)
    assert groups == pytest.approx(distribution)
    assert list(groups) == sorted(distribution, key=distribution.get, reverse=True)
    entropy = -sum(p * math.log(p) for p in distribution.values())
    assert torch.cat(samples.answer_entropy(texts)).tolist() == pytest.approx([entropy] * 2)


RANKS = torch.arange(300)
ANSWERS = {
    "all differ": RANKS,
    "two": RANKS % 2,
    "one": 0 * RANKS,
    "one and a scatter": RANKS * (RANKS % 10 == 3),
    "most have none": RANKS.double().where(RANKS % 3 == 1, math.nan),
}


def answer_entropy_of(probs, answers):
    totals = torch.stack([probs[answers == each].sum() for each in answers[~answers.isnan()].unique()])
    return torch.special.entr(totals / totals.sum()).sum()


@pytest.mark.parametrize("exponent", [0, 1, 2])
def test_the_range_of_the_answers_entropy_covers_and_narrows(exponent):
    log_probs = (-exponent * (RANKS + 1.0).double().log()).log_softmax(0)
    largest = toy_samples(log_probs[None], 1, k=40, repeats=200)
    for answers in ANSWERS.values():
        widths = []
        for samples in map(largest.head, (2, 10, 40)):
            low, high = ends = samples.answer_entropy(answers[samples.tokens[..., 0]])
            is_answered = ~low.isnan()
            ends = type(ends)(low[is_answered], high[is_answered])
            assert coverage(ends, answer_entropy_of(log_probs.exp(), answers)) >= 0.93
            widths.append((high - low).nanmean())
        assert widths[2] < 0.8 * widths[0]


def test_the_range_tells_apart_entropies_that_the_weights_cannot():
    steep, flat = (toy_samples(-exponent * (RANKS + 1.0).log()[None], 1, k=20) for exponent in (1.6, 0))
    assert steep.answer_entropy(steep.tokens[..., 0]).high < 3 < flat.answer_entropy(flat.tokens[..., 0]).high


def test_weights_of_a_strategys_own_give_a_certain_range():
    log_probs = (-1.5 * (RANKS + 1.0).double().log()).log_softmax(0)
    engine = engine_of(markov_model(log_probs[None], 1))
    samples = STRATEGIES["systematic_beam"](engine, root_keys(0, 1, 50), 10)
    for answers in ANSWERS.values():
        ends = samples.answer_entropy(answers[samples.tokens[..., 0]])
        assert coverage(ends, answer_entropy_of(log_probs.exp(), answers)) == 1


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_probability_bounds_hold_for_rows_and_keys(seed, k):
    samples = toy_samples(LOGITS, 3, k, seed=seed)
    for end in samples.probability_bounds():
        torch.testing.assert_close(end, samples.log_probs.exp())
    [texts] = samples.texts(Words())
    truth = [expectation(lambda tokens, key=key: text(tokens) == key, DISTRIBUTION) for key in texts]
    low, high = ends = samples.probability_bounds(texts)
    assert coverage(ends, torch.tensor(truth, dtype=torch.float64)) == 1
    torch.testing.assert_close(high - low, samples.log_unsampled_mass.exp().expand(1, k))


def test_group_weights_are_unbiased():
    samples = toy_samples(LOGITS, 3, k=3, repeats=3000)
    shares = torch.tensor([groups.get(3, 0.0) for groups in samples.group(samples.lengths)])
    assert_unbiased(shares, expectation(lambda tokens: len(tokens) == 3, DISTRIBUTION))


@pytest.mark.parametrize(
    "keys",
    [[1, 2, 2, 3], [[1, 2, 2, 3]], torch.tensor([[1, 2, 2, 3]]), list(torch.tensor([1, 2, 2, 3]))],
)
def test_votes_are_weighted_and_fillers_have_none(keys):
    assert whole(0.4, 0.3, 0.3, 0).group(keys) == [pytest.approx({2: 0.6, 1: 0.4})]
    assert whole(0.4, 0.3, 0.3, 0).vote(keys) == [2]
    assert whole(0.8, 0.1, 0.1, 0).vote(keys) == [1]


@pytest.mark.parametrize(
    "keys", [[None, None, 7, 8], torch.tensor([math.nan, math.nan, 7, 8]), [math.nan, None, 7, 8]]
)
def test_a_row_without_an_answer_abstains(keys):
    samples = whole(0.5, 0.3, 0.05, 0.15)
    assert samples.vote(keys) == [8]
    assert samples.group(keys) == [pytest.approx({None: 0.8, 8: 0.15, 7: 0.05})]
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert torch.cat(samples.answer_entropy(keys)).tolist() == pytest.approx([entropy] * 2)
    [decision] = minimum_bayes_risk(samples, keys, lambda cs, rs: [[c == r for r in rs] for c in cs])
    assert decision == (8, 3, pytest.approx(0.75))


def test_empty_and_very_rare_answers_are_answers():
    assert whole(0.6, 0.3, 0.1).vote([None, "", 0]) == [""]
    rare = sample_of(torch.tensor([0.0, -2001.0, -2000.0]), torch.tensor(-math.inf))
    assert rare.vote([None, "a", "b"]) == ["b"]


def test_with_no_answer_at_all_nothing_wins():
    samples, keys = whole(0.5, 0.5, 0), [None, None, "filler"]
    assert samples.vote(keys) == [None]
    assert torch.cat(samples.answer_entropy(keys)).isnan().all()
    [decision] = minimum_bayes_risk(samples, keys)
    assert decision.text is None
    assert math.isnan(decision.expected_utility)


def test_keys_must_match_the_rows():
    with pytest.raises(ValueError, match="1 lists of 2 or 2 in one list"):
        whole(0.5, 0.5).group([["a"]])
    with pytest.raises(TypeError, match="not one string"):
        whole(0.5, 0.5).group("ab")


@pytest.mark.parametrize("name", ["chrf", "bleu"])
def test_minimum_bayes_risk_maximises_the_expected_score(name):
    samples = toy_samples(LOGITS, 3, k=len(DISTRIBUTION) + 2, temperature=2.0)
    distribution, texts = markov_distribution(LOGITS, 3, temperature=2.0), samples.texts(Words())

    def expected(candidate):
        metric = getattr(sacrebleu, f"sentence_{name}")
        return expectation(lambda tokens: metric(candidate, [text(tokens)]).score, distribution)

    [decision] = minimum_bayes_risk(samples, texts, name)
    assert decision.text == texts[0][decision.row] == max(set(texts[0]), key=expected)
    assert decision.expected_utility == pytest.approx(expected(decision.text))


def test_any_utility_has_a_row_per_candidate():
    def pinball(candidates, references):  # its best guess is the 90th percentile
        return [[-max(0.9 * (r - c), 0.1 * (c - r)) for r in references] for c in candidates]

    samples = whole(0.5, 0.3, 0.15, 0.05)
    assert minimum_bayes_risk(samples, [1, 2, 3, 4], pinball)[0][:2] == (3, 2)
    with pytest.raises(ValueError, match="matrix of 4 candidates by 4 references"):
        minimum_bayes_risk(samples, [1, 2, 3, 4], lambda candidates, references: [1.0] * 4)


def test_bleu_as_a_utility_follows_the_language():
    samples, texts = whole(0.4, 0.3, 0.3), ["天气很好", "这是一只猫", "这是一只狗"]
    with pytest.raises(ValueError, match="trg_lang"):
        minimum_bayes_risk(samples, texts, "bleu")
    assert minimum_bayes_risk(samples, texts, "bleu", trg_lang="zh")[0].row == 1
    with pytest.raises(TypeError, match='"chrf", "bleu" or a function'):
        minimum_bayes_risk(samples, texts, "comet")


def test_a_utility_can_see_the_source():
    def copies(candidates, references, source):
        return [[candidate == source] * len(references) for candidate in candidates]

    samples = toy_samples(LOGITS, 3, k=2, repeats=4)
    samples.settings["repeats"], texts = 2, [["a", "b"]] * 4
    for sources in (["b", "a"], ["b", "b", "a", "a"]):
        assert [each.text for each in minimum_bayes_risk(samples, texts, copies, sources=sources)] == [
            *"bbaa"
        ]
    with pytest.raises(ValueError, match="sources for 3 inputs, and there are 2"):
        minimum_bayes_risk(samples, texts, copies, sources=[*"abc"])
    with pytest.raises(ValueError, match="only a function can read"):
        minimum_bayes_risk(samples, texts, sources=[*"ab"])
