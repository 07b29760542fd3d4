import pytest
import torch
from tiny_commands import tiny_tokenizer
from tiny_translators import TAGS, save_translator
from toys import drawn, padded_batch, plain_logits, tiny_llama, tiny_t5
from transformers import AutoTokenizer

from sbs_decode import Samples, expected_score, extend, sample
from sbs_decode.errors import InputError
from sbs_decode.strategies import STRATEGIES
from sbs_decode.text.references import ReferenceTokens

PROMPTS, REFERENCES = [[2, 3, 4], [3]], ["a b a", ["b", "a a b b"]]
SETTINGS = {"k": 4, "seed": 0, "max_new_tokens": 5, "temperature": 0.7}


def draw(model, **settings):
    settings = SETTINGS | {"references": REFERENCES, "tokenizer": tiny_tokenizer()} | settings
    return sample(model, **padded_batch(model, PROMPTS), **settings)


def bleu(samples, references=REFERENCES, **options):
    return expected_score(samples, samples.texts(tiny_tokenizer()), references, **options)


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
@pytest.mark.parametrize(
    "settings",
    [{"repeats": 2}, {"k": 70}, {"max_new_tokens": 1, "k": 7}, *({"strategy": s} for s in STRATEGIES)],
)
def test_the_record_equals_a_plain_pass_and_changes_no_draw(build, settings):
    model = build()
    samples, plain = draw(model, **settings), draw(model, **settings, references=None)
    assert all(torch.equal(samples[name], plain[name]) for name in ("sequences", "log_probs"))
    assert plain.reference_probs is None
    repeats = settings.get("repeats", 1)
    assert samples.reference_tokens[::repeats].tolist() == [[2, 3, 2, 1, -1, -1, -1], [3, 1, 2, 2, 3, 3, 1]]
    expected = torch.zeros_like(samples.reference_probs)
    for search, rows in enumerate(drawn(samples)):
        tokens = samples.reference_tokens[search]
        for row, sequence in enumerate(rows):
            probs = (plain_logits(model, PROMPTS[search // repeats], sequence[:-1]) / 0.7).softmax(-1)
            expected[search, row, :, : len(sequence)] = (probs[:, tokens] * (tokens >= 0)).T
    torch.testing.assert_close(samples.reference_probs, expected, atol=1e-5, rtol=0)


def test_the_probabilities_are_those_after_the_processors():
    samples = draw(tiny_llama(), suppress_tokens=[3], top_k=2)
    assert not samples.reference_probs[0, :, 1].any()
    is_drawn = samples.tokens[0] == 2
    torch.testing.assert_close(
        samples.reference_probs[0, :, 0][is_drawn], samples.token_log_probs[0][is_drawn].exp().float()
    )


def test_heads_selections_and_joins_keep_the_correction(tmp_path):
    model = tiny_llama()
    samples = draw(model, k=6)
    assert not torch.allclose(bleu(samples).value, bleu(samples, method="unordered_set").value)
    torch.testing.assert_close(bleu(samples.head(4)).value, bleu(draw(model)).value, atol=1e-4, rtol=0)
    torch.testing.assert_close(bleu(samples.select(1), REFERENCES[1:]).value, bleu(samples).value[1:])
    short = draw(model, k=6, references=["a", "b"], max_new_tokens=3)
    Samples.cat([short, samples]).save(tmp_path / "both")
    both = Samples.load(tmp_path / "both")
    expected = torch.cat([bleu(short, ["a", "b"]).value, bleu(samples).value])
    torch.testing.assert_close(bleu(both, ["a", "b", *REFERENCES]).value, expected)


@pytest.mark.parametrize("settings", [{"references": ["a b", "b"]}, {"strategy": "systematic_beam"}])
def test_other_results_get_the_plain_estimate(settings):
    model = tiny_llama()
    estimate = bleu(draw(model, **settings))
    assert not estimate.has_control_variate
    assert torch.equal(estimate.value, bleu(draw(model, **settings | {"references": None})).value)


def test_an_extended_sample_gets_the_plain_estimate():
    model = tiny_llama()
    longer = extend(model, draw(model), **padded_batch(model, PROMPTS), n=2, tokenizer=tiny_tokenizer())
    assert not bleu(longer).has_control_variate
    plain = bleu(draw(model, k=6), method="unordered_set")
    torch.testing.assert_close(bleu(longer).value, plain.value, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"tokenizer": None}, "pass `tokenizer`"), ({"references": ["a"]}, "references for 1 inputs")],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        draw(tiny_llama(), **settings)


@pytest.mark.download
@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilbert/distilgpt2"])
def test_tokens_end_where_their_words_do(name):
    """T5 lacks some of these characters and rewrites others, and GPT-2 spells them in bytes."""
    tokenizer, text = (
        AutoTokenizer.from_pretrained(name),
        "Un c\u0153ur\u00a0\u732b \ufb01n\u2026 anticonstitutionnel \u732b",
    )
    tokens, ends = (each[0].tolist() for each in ReferenceTokens.of([[text]], tokenizer))
    assert (tokens[-1], ends[-1]) == (tokenizer.eos_token_id, -1)
    assert ends[:-1] == sorted(ends[:-1])
    assert {2, 6, 10, 29, 30} <= set(ends)


@pytest.mark.parametrize("kind", [*TAGS, "marian"])
def test_a_translator_needs_no_target_language(kind, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_translator(kind, tmp_path / kind))
    tokens, ends = (each[0].tolist() for each in ReferenceTokens.of([["ab c"]], tokenizer))
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "ab c"
    assert ends == [0, 1, 2, 2, 3, -1]
