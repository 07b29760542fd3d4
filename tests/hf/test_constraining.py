"""`grammar`, `conditional` and stateful processors, through the entry points."""

import json
import math
import re
from collections import Counter

import pytest
import torch
import transformers
from tiny_translators import save_translator
from tokenizers import Tokenizer, decoders, models
from toys import (
    EOS,
    assert_follows,
    assert_rescores,
    drawn,
    enumerate_sequences,
    model_distribution,
    padded_batch,
    plain_logits,
    tiny_llama,
    tiny_t5,
)

from sbs_decode import Grammar, StatefulLogitsProcessor, extend, install, rescore, sample
from sbs_decode.errors import (
    ChangedModelError,
    InputError,
    InputTypeError,
    SearchBudgetError,
    UnsupportedSettingError,
)
from sbs_decode.grammars.matching import GrammarConstraint
from sbs_decode.hf.engine.tree import TreeRunner
from sbs_decode.jobs.model import TextModel

PROMPTS, PATTERN = [[2, 3, 4, 3], [2, 4]], "(ab|b){1,2}a?"
PIECES = ["", "", "a", "b", "ab"]


def tiny_bloom():
    """ALiBi rules out tree attention, so each pass of the search starts again from the prompt."""
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "eos_token_id": EOS, "bos_token_id": 2}
    config = transformers.BloomConfig(vocab_size=5, hidden_size=16, n_head=2, initializer_range=0.3, **tokens)
    return transformers.BloomForCausalLM(config).eval()


all_kinds = pytest.mark.parametrize("build", [tiny_llama, tiny_t5, tiny_bloom])


def setup(build, prompts=PROMPTS):
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1, "a": 2, "b": 3, "ab": 4}, "<pad>"))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>"
    )
    model = build()
    return model, padded_batch(model, prompts) | {"tokenizer": tokenizer, "max_new_tokens": 4}


def spell(tokens):
    return "".join(PIECES[token] for token in tokens)


def matches(tokens):
    return 0 not in tokens and re.fullmatch(PATTERN, spell(tokens))


def masked_distribution(model, prompt):
    texts = {first + second + end for first in ("ab", "b") for second in ("", "ab", "b") for end in ("", "a")}

    def next_log_probs(prefix):
        allowed = [any(text.startswith(spell((*prefix, token))) for text in texts) for token in (2, 3, 4)]
        mask = torch.tensor([False, spell(prefix) in texts, *allowed])
        return plain_logits(model, prompt, prefix)[-1].masked_fill(~mask, -math.inf).log_softmax(-1)

    return enumerate_sequences(next_log_probs, 4)


@all_kinds
def test_the_whole_conditional_distribution_is_found(build):
    model, inputs = setup(build)
    samples = sample(model, **inputs, k=60, seed=0, temperature=0.7, grammar=Grammar.regex(PATTERN))
    assert_rescores(model, PROMPTS, samples, 0.7)
    for index, prompt in enumerate(PROMPTS):
        distribution = {
            tokens: math.exp(each)
            for tokens, each in model_distribution(model, prompt, 4, 0.7).items()
            if matches(tokens)
        }
        total = sum(distribution.values())
        weights = dict(zip(drawn(samples)[index], samples.weights()[index].tolist(), strict=False))
        assert weights == pytest.approx({tokens: p / total for tokens, p in distribution.items()}, rel=1e-3)
        assert float(samples.acceptance.value[index]) == pytest.approx(total, rel=1e-3)
    again = rescore(model, samples, **inputs | {"tokenizer": None})
    torch.testing.assert_close(again[samples.valid], samples.log_probs[samples.valid], atol=1e-4, rtol=0)


@all_kinds
def test_conditioning_gives_what_rejection_would_under_the_same_seed(build):
    model, inputs = setup(build)
    inputs |= {"k": 4, "seed": 5, "repeats": 2, "distinct_by": "text", "suppress_tokens": [0]}
    conditioned = sample(model, **inputs, grammar=Grammar.regex(PATTERN))
    rejected = sample(model, **inputs, accept=lambda _, text: re.fullmatch(PATTERN, text))
    assert conditioned.texts(inputs["tokenizer"]) == rejected.texts(inputs["tokenizer"])
    torch.testing.assert_close(conditioned.gumbels, rejected.gumbels, atol=1e-4, rtol=0)


def test_masking_samples_the_masked_distribution():
    model, inputs = setup(tiny_llama, PROMPTS[:1])
    samples = sample(
        model, **inputs, k=1, seed=0, repeats=3000, grammar=Grammar.regex(PATTERN), conditional=False
    )
    distribution = {
        tokens: math.exp(log_prob) for tokens, log_prob in masked_distribution(model, PROMPTS[0]).items()
    }
    assert_follows([rows[0] for rows in drawn(samples)], distribution)
    assert samples.acceptance is None


def test_each_token_is_read_once_for_the_mask_and_at_most_once_for_drafts(monkeypatch):
    model, inputs = setup(tiny_llama)
    advance, tokens, rows = GrammarConstraint.advance, [], []
    monkeypatch.setattr(
        GrammarConstraint, "advance", lambda *given: tokens.append(given[2]) or advance(*given)
    )
    allowed = GrammarConstraint.allowed
    monkeypatch.setattr(
        GrammarConstraint, "allowed", lambda *given: rows.append(len(given[1])) or allowed(*given)
    )
    inputs |= {"grammar": Grammar.regex("[ab]{30}"), "max_new_tokens": 40}
    sample(model, **inputs, k=8, seed=0, conditional=False)
    assert sum(rows[1:]) <= len(tokens) - tokens.count(EOS) <= 2 * sum(rows[1:])


@all_kinds
@pytest.mark.parametrize("conditional", [True, False])
def test_extend_rescore_and_generate_keep_the_grammar(build, conditional):
    install()
    model, inputs = setup(build)
    options = {"seed": 0, "grammar": Grammar.regex(PATTERN), "conditional": conditional}
    first, at_once = (sample(model, **inputs, **options, k=k) for k in (2, 5))
    for longer in (extend(model, first, **inputs, n=3), extend(model, first, **inputs, **options, n=3)):
        assert drawn(longer) == drawn(at_once)
        torch.testing.assert_close(longer.weights(), at_once.weights(), atol=1e-4, rtol=0)
    torch.testing.assert_close(rescore(model, first, **inputs), first.log_probs, atol=1e-4, rtol=0)
    sequences = model.generate(**inputs, **options, strategy="stochastic_beam", num_beams=5)
    assert torch.equal(sequences, at_once.sequences)
    with pytest.raises(ChangedModelError):
        extend(model, first, **inputs, n=1, grammar=Grammar.regex("[ab]*"))
    with pytest.raises(InputError, match="cannot change"):
        rescore(model, first, **inputs, conditional=not conditional)


def test_a_masked_sample_cannot_reach_a_target_without_the_grammar():
    model, inputs = setup(tiny_llama)
    samples = sample(model, **inputs, k=2, seed=0, grammar=Grammar.regex(PATTERN), conditional=False)
    with pytest.raises(InputError, match="drawn with a grammar"):
        samples.weights(target=rescore(model, samples, **inputs, grammar=None))


def test_tokens_that_the_checkpoint_forces_pass_a_mask():
    model, inputs = setup(tiny_t5)
    inputs |= {"grammar": Grammar.regex("a{2}|a{9}"), "forced_bos_token_id": 0, "forced_eos_token_id": EOS}
    assert drawn(sample(model, **inputs, k=2)) == [[(0, 2, 2, EOS)]] * 2
    samples = sample(model, **inputs | {"max_new_tokens": 3}, k=1, conditional=False)
    assert drawn(samples) == [[(0, 2, EOS)]] * 2
    assert samples.truncated.all()


@all_kinds
def test_a_catalogue_can_be_conditioned_on(build):
    model, inputs = setup(build)
    catalogues = [[(2, 1), (2, 3, 1), (4, 4, 1)], [(3, 1), (3, 2, 2, 1)]]
    start = 1 if model.config.is_encoder_decoder else 4

    def allowed(index, ids):
        prefix = tuple(ids[start:].tolist())
        return [item[len(prefix)] for item in catalogues[index] if item[: len(prefix)] == prefix]

    inputs |= {"tokenizer": None, "prefix_allowed_tokens_fn": allowed}
    samples = extend(model, sample(model, **inputs, k=1, seed=0, conditional=True), **inputs, n=2)
    for prompt, items, rows, weights in zip(
        PROMPTS, catalogues, drawn(samples), samples.weights(), strict=True
    ):
        distribution = model_distribution(model, prompt, 4)
        assert sorted(rows) == items
        expected = torch.tensor([distribution[item] for item in rows]).softmax(0)
        assert weights[: len(rows)].tolist() == pytest.approx(expected.tolist(), rel=1e-3)
    for given in (inputs, padded_batch(model, PROMPTS)):
        again = rescore(model, samples, **given)
        torch.testing.assert_close(again[samples.valid], samples.log_probs[samples.valid], atol=1e-4, rtol=0)


class NoTokenThrice(StatefulLogitsProcessor):
    def start(self, index):
        return Counter({2 + index: 1})

    def advance(self, state, token):
        return state + Counter([token])

    def process(self, states, scores):
        return scores.masked_fill(
            torch.tensor([[state[id] > 1 for id in range(5)] for state in states]), -math.inf
        )


@all_kinds
@pytest.mark.parametrize("options", [{}, {"grammar": Grammar.regex(PATTERN)}])
def test_a_stateful_processor_equals_its_stateless_twin(build, options):
    model, inputs = setup(build)
    start = 1 if model.config.is_encoder_decoder else 4

    def twin(input_ids, scores):
        indices = torch.arange(2).repeat_interleave(len(scores) // 2).tolist()
        states = [
            Counter([2 + index, *ids[start:].tolist()]) for index, ids in zip(indices, input_ids, strict=True)
        ]
        return NoTokenThrice().process(states, scores)

    expected = sample(model, **inputs, **options, k=7, seed=0, logits_processor=[twin])
    inputs |= {"logits_processor": [NoTokenThrice()]}
    samples = extend(model, sample(model, **inputs, **options, k=3, seed=0), **inputs, n=4)
    assert drawn(samples) == drawn(expected)
    torch.testing.assert_close(rescore(model, samples, **inputs), expected.log_probs, atol=1e-4, rtol=0)


def test_mistakes_are_named():
    model, inputs = setup(tiny_llama)
    grammar, calls = Grammar.regex(PATTERN), []

    def counts_calls(input_ids, scores):
        calls.append(None)
        return scores * len(calls)

    for options, message in [
        ({"grammar": "ab"}, "must be a `Grammar`"),
        ({"grammar": grammar, "tokenizer": None}, "pass `tokenizer`"),
        ({"grammar": grammar, "strategy": "systematic_beam"}, "`conditional=False`"),
        ({"grammar": grammar, "conditional": "no"}, "True or False"),
        ({"grammar": grammar, "max_expansions": 2}, "input 0 needs more than the 2"),
        ({"grammar": Grammar.choice(["c"])}, "cannot spell"),
        ({"grammar": Grammar.regex("b{5}")}, "up to 4 tokens"),
        ({"conditional": True}, "needs a `grammar` or"),
        ({"max_expansions": 9}, "budget of a conditional search"),
    ]:
        with pytest.raises((InputError, InputTypeError), match=message):
            sample(model, **inputs | options, k=2, seed=0)
    with pytest.raises(UnsupportedSettingError, match=r"StatefulLogitsProcessor.*`grammar=`"):
        sample(model, **inputs, k=2, logits_processor=[counts_calls])


def test_the_default_goes_by_the_grammar_and_is_recorded():
    model, inputs = setup(tiny_llama)
    few, free = Grammar.regex(PATTERN), Grammar.regex("[ab]*")
    for options, expected in [
        ({"grammar": few}, True),
        ({"grammar": free}, False),
        ({"grammar": [few, free]}, False),
        ({"grammar": free, "max_expansions": 99}, True),
    ]:
        assert sample(model, **inputs, **options, k=2, seed=0).settings["conditional"] is expected


@pytest.mark.parametrize("conditional", [True, False])
def test_each_input_may_have_its_own_grammar_and_keys(conditional):
    model, inputs = setup(tiny_llama)
    grammars = [Grammar.regex("a{1,3}"), Grammar.regex("b{1,3}")]
    inputs |= {"distinct_by": lambda index, text: min(text.count("ab"[index]), 2)}
    samples = sample(model, **inputs, k=2, seed=0, repeats=2, grammar=grammars, conditional=conditional)
    texts = samples.texts(inputs["tokenizer"])
    assert [sorted(text[:2] for text in row) for row in texts] == [["a", "aa"]] * 2 + [["b", "bb"]] * 2
    joined = type(samples).cat([samples.select(3), samples.select(0)])
    again = rescore(model, joined, **inputs | padded_batch(model, PROMPTS[::-1]))
    torch.testing.assert_close(again, joined.log_probs, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="1 grammars for 2 inputs"):
        sample(model, **inputs, k=1, grammar=grammars[:1])


@all_kinds
def test_without_eos_a_choice_has_the_probability_of_its_text(build):
    model, inputs = setup(build)
    samples = sample(model, **inputs, k=4, seed=0, grammar=Grammar.choice(["ab", "b"], eos=False))
    assert not samples.truncated.any()
    for prompt, rows, weights in zip(PROMPTS, drawn(samples), samples.weights(), strict=True):
        first, second = (plain_logits(model, prompt, prefix)[-1].softmax(-1) for prefix in ((), (2,)))
        truth = {(3,): float(first[3]), (4,): float(first[4]), (2, 3): float(first[2] * second[3])}
        expected = {tokens: p / sum(truth.values()) for tokens, p in truth.items()}
        assert dict(zip(rows, weights.tolist(), strict=False)) == pytest.approx(expected, rel=1e-3)


def test_an_input_that_runs_out_of_its_budget_leaves_the_others():
    model, inputs = setup(tiny_llama)
    easy = Grammar.choice(["b"])
    inputs |= {"k": 2, "seed": 0, "repeats": 2, "max_new_tokens": 20, "max_expansions": 30}
    with pytest.raises(SearchBudgetError, match=r"input 0 .* stuck at '[ab]+'") as caught:
        sample(model, **inputs, grammar=[Grammar.regex("[ab]*c"), easy])
    assert (caught.value.finished, [*caught.value.failures]) == ([1], [0])
    assert drawn(caught.value.samples) == drawn(sample(model, **inputs, grammar=easy))[2:]
    assert caught.value.samples.settings["repeats"] == 2
    again = sample(model, **inputs | {"max_expansions": 99}, grammar=easy)
    joined = caught.value.samples.cat([caught.value.samples, again])
    assert (joined.settings["repeats"], joined.settings["max_expansions"]) == (2, 99)


def test_an_incomplete_row_is_marked_and_reaches_no_function():
    model, inputs = setup(tiny_llama)
    inputs |= {"k": 3, "seed": 0, "grammar": Grammar.choice(["ab", "b", "aaaaa"]), "conditional": False}
    stopped = sample(model, **inputs, stopping_criteria=[lambda ids, scores: ids[:, -1] == 2])
    marks = {(row["text"], row["truncated"]) for row in stopped.records(inputs["tokenizer"])}
    assert marks == {("a", True), ("ab", False), ("b", False)}
    key = {"ab": 1, "b": 2}.__getitem__
    assert sample(model, **inputs, distinct_by=key).truncated.sum(1).tolist() == [1, 1]
    assert not sample(model, **inputs, accept=lambda _, text: key(text) > 0).truncated.any()


@pytest.mark.parametrize("bias", [0.0, -8.0])
def test_the_head_of_a_conditional_sample_with_keys_is_the_smaller_sample(bias):
    model, inputs = setup(tiny_llama)
    inputs |= {"seed": 0, "repeats": 30, "sequence_bias": [[[3], bias]], "distinct_by": "text"}
    small, large = (sample(model, **inputs, k=k, grammar=Grammar.regex("ab|aa|b")) for k in (2, 3))
    assert drawn(large.head(2).draws) == drawn(small.draws)
    torch.testing.assert_close(large.head(2).draws.threshold, small.draws.threshold, atol=1e-4, rtol=0)
    torch.testing.assert_close(large.head(2).weights(), small.weights(), atol=1e-4, rtol=0)


def chat(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def test_all_six_objects_of_a_schema_come_from_few_prefixes(smollm):
    model, tokenizer = smollm
    properties = {
        "sentiment": {"enum": ["positive", "negative", "neutral"]},
        "urgent": {"enum": ["yes", "no"]},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    inputs = chat(
        tokenizer,
        "Classify this message as JSON with the keys sentiment and urgent: My parcel never arrived.",
    )
    samples = sample(
        model,
        **inputs,
        k=6,
        seed=0,
        tokenizer=tokenizer,
        grammar=Grammar.json_schema(schema),
        distinct_by=json.loads,
    )
    objects = {tuple(json.loads(text).values()) for text in samples.texts(tokenizer)[0]}
    assert objects == {(mood, urgent) for mood in properties["sentiment"]["enum"] for urgent in ("yes", "no")}
    assert samples.expansions <= 350


def tokenisations(vocabulary, text):
    if not text:
        yield ()
    for length in range(1, len(text) + 1):
        if text[:length] in vocabulary:
            yield from (
                (vocabulary[text[:length]], *rest) for rest in tokenisations(vocabulary, text[length:])
            )


@torch.no_grad()
def test_the_probabilities_of_five_choices_agree_with_brute_force(smollm):
    model, tokenizer = smollm
    cities, vocabulary = ["Rome", "Oslo", "Lima", "Bern", "Kyiv"], tokenizer.get_vocab()
    prompt = tokenizer("A city:\n", return_tensors="pt")
    start = prompt.input_ids.shape[1]

    def probability(text):
        rows = [torch.tensor([*tokens, tokenizer.eos_token_id]) for tokens in tokenisations(vocabulary, text)]
        targets = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
        logits = model(torch.cat([prompt.input_ids.expand(len(rows), -1), targets.clamp(min=0)], 1)).logits
        losses = torch.nn.functional.cross_entropy(logits[:, start - 1 : -1].mT, targets, reduction="none")
        return float(losses.double().sum(1).neg().exp().sum())

    truth = {city: probability(city) for city in cities}
    total = sum(truth.values())
    options = {"seed": 0, "tokenizer": tokenizer, "grammar": Grammar.choice(cities), "distinct_by": "text"}
    for k, tolerance in [(5, 0.01), (6, 1e-4)]:  # a sixth does not exist, so the search covers everything
        samples = sample(model, **prompt, k=k, **options)
        expected = {city: p / total for city, p in truth.items()}
        assert samples.group(samples.texts(tokenizer)) == [pytest.approx(expected, abs=tolerance)]
        assert float(samples.acceptance.value) == pytest.approx(total, rel=3 * tolerance)


@pytest.mark.parametrize("kind", ["nllb", "m2m100", "mbart25", "marian"])
@pytest.mark.parametrize("conditional", [True, False])
def test_a_grammar_follows_the_language_tag(kind, conditional, tmp_path):
    model = TextModel.load(save_translator(kind, tmp_path / kind), "cpu", source_lang="de", target_lang="fr")
    options = {"grammar": Grammar.choice(["a b", "c"]), "distinct_by": "text", "conditional": conditional}
    samples = model.sample(model.encode(["ab"]), 2, 0, 8, tokenizer=model.tokenizer, **options)
    assert sorted(samples.texts(model.tokenizer)[0]) == ["a b", "c"]


def test_a_grammar_holds_for_the_text_of_t5(t5_small):
    model, tokenizer = t5_small
    choices = ["Il pleut.", "Il neige.", "Ça va."]
    inputs = tokenizer("translate English to French: It is raining.", return_tensors="pt")
    for conditional in (True, False):
        options = {"grammar": Grammar.choice(choices), "distinct_by": "text", "conditional": conditional}
        samples = sample(model, **inputs, k=2, seed=0, tokenizer=tokenizer, **options)
        [texts] = samples.texts(tokenizer)
        assert texts[0] == "Il pleut."
        assert texts[1] in choices[1:]


@pytest.mark.download
@pytest.mark.parametrize("conditional", [False, True])
def test_text_that_a_grammar_forces_takes_few_passes_and_changes_no_draw(smollm, conditional, monkeypatch):
    (model, tokenizer), passes, forward = smollm, [], TreeRunner.forward
    monkeypatch.setattr(TreeRunner, "forward", lambda *args: passes.append(1) or forward(*args))
    text = "The quick brown fox jumps over the lazy dog"
    settings = {"grammar": Grammar.regex(f"{text}[.,]"), "conditional": conditional, "tokenizer": tokenizer}

    def run():
        passes.clear()
        samples = sample(model, chat(tokenizer, f"Repeat: {text}.")["input_ids"], k=1, seed=0, **settings)
        return samples.tokens.tolist(), len(passes)

    tokens, few = run()
    monkeypatch.setattr(GrammarConstraint, "forced", lambda *_: iter(()))
    same_tokens, many = run()
    assert tokens == same_tokens
    assert few <= 0.75 * many
