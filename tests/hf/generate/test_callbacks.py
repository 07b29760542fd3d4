"""Logits processors and stopping criteria on rows that fork and trade places."""

import math

import pytest
import torch
import transformers
from architecture_checks import mixing_depths
from tokenizers import Tokenizer, decoders, models
from toys import drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import sample

PROMPTS = [[3, 4], [4, 2, 3]]


def whole_support(model, prompt, **settings):
    """Every sequence of up to three tokens, with its log-probability."""
    samples = sample(model, torch.tensor([prompt]), k=200, max_new_tokens=3, **settings)
    return dict(zip(drawn(samples)[0], samples.log_probs[0].tolist(), strict=False))


def stock_log_prob(model, prompt, tokens, **settings):
    """Steer stock sampling along `tokens`, reading its scores just before they are steered."""
    steps = []

    def steer(ids, scores):
        token = tokens[len(steps)]
        steps.append(float(scores.log_softmax(-1)[0, token]))
        return torch.where(torch.arange(scores.shape[1]) == token, 0.0, -torch.inf)[None]

    model.generate(torch.tensor([prompt]), max_new_tokens=len(tokens), logits_processor=[steer], **settings)
    return sum(steps)


@pytest.mark.parametrize(
    "settings", [{"encoder_repetition_penalty": 3.0}, {"encoder_no_repeat_ngram_size": 2}]
)
def test_processors_built_from_the_inputs_follow_their_input(settings):
    model = tiny_t5()
    samples = sample(model, **padded_batch(model, PROMPTS), k=4, seed=0, max_new_tokens=3, **settings)
    for prompt, sequences, log_probs in zip(PROMPTS, drawn(samples), samples.log_probs.tolist(), strict=True):
        expected = [stock_log_prob(model, prompt, tokens, **settings) for tokens in sequences]
        assert log_probs == pytest.approx(expected, abs=1e-4)


def test_an_unknown_processor_sees_k_rows_per_input():
    def ban_by_input(ids, scores):
        return scores.scatter(1, torch.tensor([2, 3]).repeat_interleave(5)[:, None], -torch.inf)

    model = tiny_llama()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=5, seed=[0, 1], max_new_tokens=6, logits_processor=[ban_by_input])
    assert [{2, 3} - set(row.flatten().tolist()) for row in samples.tokens] == [{2}, {3}]


class RowGrammar:
    """Bans each row's last token but one, which it remembers by row."""

    previous = None

    def __call__(self, ids, scores):
        banned, self.previous = self.previous, ids[:, -1:]
        return scores if banned is None else scores.scatter(1, banned, -torch.inf)


class CountsCalls:
    calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        return torch.full((len(ids),), self.calls >= 4)


@pytest.mark.parametrize(
    ("name", "callback"),
    [
        ("logits_processor", RowGrammar()),
        ("logits_processor", transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, None)),
        ("stopping_criteria", CountsCalls()),
        ("stopping_criteria", transformers.MaxTimeCriteria(60)),
    ],
)
def test_state_kept_between_calls_is_refused_by_name(name, callback):
    with pytest.raises(ValueError, match=f"{type(callback).__name__} cannot follow a beam"):
        sample(tiny_llama(), torch.tensor([[3, 4]]), k=4, seed=0, max_new_tokens=6, **{name: [callback]})


@pytest.mark.parametrize(
    "criterion",
    [lambda ids, _: ids[:, -1] == 3, lambda ids, _: bool(ids[0, -1] == 3)],
    ids=["a verdict per row", "one verdict"],
)
def test_each_row_stops_at_its_own_step(criterion):
    expected = whole_support(tiny_llama(), [3, 4], eos_token_id=[1, 3])
    assert whole_support(tiny_llama(), [3, 4], stopping_criteria=[criterion]) == pytest.approx(expected)


@pytest.mark.parametrize("source", ["argument", "config", "checkpoint"])
def test_stop_strings_stop_each_row_and_are_recorded(source):
    letters = Tokenizer(models.BPE({letter: index for index, letter in enumerate("_.abcdef")}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    model, settings = tiny_llama(8, eos_token_id=None), {"stop_strings": ["ab"], "max_new_tokens": 4}
    if source == "config":
        settings = {"generation_config": transformers.GenerationConfig(**settings)}
    elif source == "checkpoint":
        model.generation_config.stop_strings = settings.pop("stop_strings")

    samples = sample(model, torch.tensor([[4, 5]]), k=600, seed=0, tokenizer=tokenizer, **settings)
    texts = tokenizer.batch_decode([list(tokens) for tokens in drawn(samples)[0]])
    assert {len(text) for text in texts} == {2, 3, 4}
    assert all("ab" not in text[:-1] and (text.endswith("ab") or len(text) == 4) for text in texts)
    assert samples.settings["stop_strings"] == ["ab"]


def test_a_processor_runs_once_at_each_step_and_a_few_times_more():
    lengths = []

    def note(ids, scores):
        lengths.append(ids.shape[1])
        return scores

    sample(
        tiny_llama(), torch.tensor([[3]]), k=4, max_new_tokens=40, eos_token_id=None, logits_processor=[note]
    )
    assert lengths[:40] == [*range(1, 41)]
    assert len(lengths) <= 42


class ActsOnce:
    calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        return scores.index_fill(1, torch.tensor(2), -torch.inf) if self.calls == 11 else scores


class FailsAtAFork:
    """As a grammar engine with a matcher for each row does."""

    previous = None

    def __call__(self, ids, scores):
        assert self.previous is None or torch.equal(self.previous, ids[:, :-1])
        self.previous = ids
        return scores


class StartsAfresh:
    """Bans token 3 in each row that has had one, and takes an input that is no longer for a new call."""

    length = math.inf

    def __call__(self, ids, scores):
        self.has_had = (ids[:, -1] == 3) | (ids.shape[1] > self.length and self.has_had)
        self.length = ids.shape[1]
        scores[self.has_had, 3] = -torch.inf
        return scores


class CountsByRow:
    """A frequency penalty that counts again unless its input has grown by one token."""

    length = None

    def __call__(self, ids, scores):
        counts = torch.zeros_like(scores).scatter_add(1, ids, torch.ones(ids.shape))
        is_next, self.length = self.length == ids.shape[1] - 1, ids.shape[1]
        self.counts = self.counts.scatter_add(1, ids[:, -1:], torch.ones(len(ids), 1)) if is_next else counts
        return scores - self.counts


@pytest.mark.parametrize("length", [12, 30])
@pytest.mark.parametrize("kind", [ActsOnce, FailsAtAFork, StartsAfresh, CountsByRow])
def test_state_that_shows_at_one_step_or_by_failing_is_refused_too(kind, length):
    settings = {"k": 4, "seed": 0, "max_new_tokens": length, "eos_token_id": None}
    with pytest.raises(ValueError, match=f"{kind.__name__} cannot follow a beam"):
        sample(tiny_llama(), torch.tensor([[3, 4]]), **settings, logits_processor=[kind()])


def test_a_stateless_processors_own_error_comes_through():
    processors = [lambda ids, scores: scores + 1 // (4 - ids.shape[1])]
    with pytest.raises(ZeroDivisionError):
        sample(
            tiny_llama(), torch.tensor([[3, 4]]), k=4, seed=0, max_new_tokens=6, logits_processor=processors
        )


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 2}, {"bad_words_ids": [[3, 2]]}]
)
def test_processors_that_read_the_prompt_follow_rows_of_any_depths(settings):
    model = tiny_llama(6)
    with mixing_depths():
        samples = sample(model, **padded_batch(model, PROMPTS), k=6, seed=0, max_new_tokens=5, **settings)
    for prompt, sequences, log_probs in zip(PROMPTS, drawn(samples), samples.log_probs.tolist(), strict=True):
        expected = [stock_log_prob(model, prompt, tokens, **settings) for tokens in sequences]
        assert log_probs == pytest.approx(expected, abs=1e-4)
