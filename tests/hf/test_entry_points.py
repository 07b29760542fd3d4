"""`sample`, `generate` and the logits processor draw from one distribution, the one that was asked for."""

import math

import pytest
import torch
import transformers
from toys import (
    EOS,
    assert_follows,
    assert_rescores,
    drawn,
    enumerate_sequences,
    model_distribution,
    ordered_pair_distribution,
    padded_batch,
    plain_logits,
    tiny_llama,
    tiny_t5,
)

import sbs_decode
from sbs_decode import StochasticBeamLogitsProcessor, sample

PROMPTS = [[2, 3], [4, 2, 3, 3, 4, 2, 2]]


@pytest.fixture(params=[tiny_llama, tiny_t5])
def model(request):
    return request.param()  # five tokens make a block of 3 and a ragged one of 2


def through_sample(model, inputs, k, seed, temperature, max_new_tokens):
    return sample(
        model, **inputs, k=k, seed=seed, temperature=temperature, max_new_tokens=max_new_tokens
    ).sequences


def through_generate(model, inputs, k, **settings):
    sbs_decode.install()
    return model.generate(**inputs, strategy="stochastic_beam", num_beams=k, **settings)


def through_processor(model, inputs, k, seed, temperature, max_new_tokens):
    beam = {"num_beams": k, "num_return_sequences": k} | ({"length_penalty": 0.0} if k > 1 else {})
    processor = StochasticBeamLogitsProcessor(k, temperature, seed)
    return model.generate(**inputs, **beam, logits_processor=[processor], max_new_tokens=max_new_tokens)


def generated(model, inputs, sequences, k):
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    rows = [tuple(row[: row.index(EOS) + 1] if EOS in row else row) for row in sequences[:, start:].tolist()]
    return [tuple(rows[first : first + k]) for first in range(0, len(rows), k)]


@pytest.mark.parametrize("entry_point", [through_sample, through_generate, through_processor])
def test_ordered_pairs_follow_sampling_without_replacement(model, entry_point):
    inputs = padded_batch(model, PROMPTS[:1] * 8000)
    sequences = entry_point(model, inputs, 2, seed=0, temperature=1.5, max_new_tokens=3)
    distribution = model_distribution(model, PROMPTS[0], 3, temperature=1.5)
    assert_follows(generated(model, inputs, sequences, 2), ordered_pair_distribution(distribution))


@pytest.mark.parametrize("k", [1, 2, 7, 30])
def test_entry_points_agree_on_a_seed(model, k):
    inputs = padded_batch(model, PROMPTS * 10)
    first, *others = (
        generated(model, inputs, entry_point(model, inputs, k, seed=5, temperature=0.7, max_new_tokens=9), k)
        for entry_point in (through_sample, through_generate, through_processor)
    )
    assert others == [first, first]


@pytest.mark.filterwarnings("ignore:some inputs have fewer")
@pytest.mark.parametrize("entry_point", [through_sample, through_generate, through_processor])
def test_k_above_the_support_returns_the_whole_support_first(model, entry_point):
    inputs, distribution = padded_batch(model, PROMPTS[:1]), model_distribution(model, PROMPTS[0], 2)
    sequences = entry_point(model, inputs, 25, seed=0, temperature=1.0, max_new_tokens=2)
    assert sorted(generated(model, inputs, sequences, 25)[0][: len(distribution)]) == sorted(distribution)


def test_a_smaller_sample_is_the_head_of_a_larger_one(model):
    small, large = (
        sample(model, **padded_batch(model, PROMPTS), k=k, seed=3, max_new_tokens=8) for k in (4, 12)
    )
    assert drawn(small) == [row[:4] for row in drawn(large)]
    torch.testing.assert_close(small.gumbels, large.gumbels[:, :4], atol=1e-5, rtol=0)
    torch.testing.assert_close(small.threshold, large.gumbels[:, 4], atol=1e-5, rtol=0)


def test_an_input_gives_the_same_sample_alone_and_in_a_padded_batch(model):
    def run(prompts, seeds):
        return drawn(sample(model, **padded_batch(model, prompts), k=6, seed=seeds, max_new_tokens=40))

    assert run(PROMPTS, [7, 8]) == run(PROMPTS[:1], [7]) + run(PROMPTS[1:], [8])


def test_repeats_equal_repeated_inputs(model):
    settings = {"k": 3, "seed": 1, "max_new_tokens": 6}
    repeated = sample(model, **padded_batch(model, PROMPTS), repeats=4, **settings)
    copied = sample(
        model, **padded_batch(model, [prompt for prompt in PROMPTS for _ in range(4)]), **settings
    )
    assert torch.equal(repeated.sequences, copied.sequences)


def favour_token_three(input_ids, scores):
    return scores + torch.eye(scores.shape[1])[3] * input_ids[:, -1:]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.3},
        {"top_k": 1},
        {"top_k": 3, "temperature": 2.0},
        {"top_p": 0.7, "temperature": 0.8},
        {"min_p": 0.3},
        {"epsilon_cutoff": 0.15},
        {"typical_p": 0.6},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[3, 4]], "min_new_tokens": 2},
        {"logits_processor": [favour_token_three], "temperature": 0.5},
        {"prefix_allowed_tokens_fn": lambda _, ids: [EOS, 2] if ids[-1] == 3 else [2, 3, 4]},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_the_distribution_is_that_of_stock_sampling(model, settings):
    inputs = padded_batch(model, PROMPTS[:1])
    torch.manual_seed(0)
    stock = model.generate(
        **inputs,
        **{"top_k": 0} | settings,
        do_sample=True,
        num_return_sequences=500,
        max_new_tokens=3,
        output_scores=True,
        return_dict_in_generate=True,
    )
    steps = torch.stack(stock.scores, 1).log_softmax(-1)
    support = sample(model, **inputs, **settings, k=100, max_new_tokens=3)
    ours = dict(zip(drawn(support)[0], support.log_probs[0].tolist(), strict=False))
    assert sum(map(math.exp, ours.values())) == pytest.approx(1)
    for row, (tokens,) in enumerate(generated(model, inputs, stock.sequences, 1)):
        assert ours[tokens] == pytest.approx(steps[row, range(len(tokens)), tokens].sum().item(), abs=1e-4)


def test_stopping_criteria_end_sequences_early(model):
    def after_token_three(input_ids, scores, **kwargs):
        return input_ids[:, -1] == 3

    def next_log_probs(prefix):
        # A stopped prefix gets a certain EOS, which is taken off again below.
        stopped = torch.eye(5)[EOS].log()
        return stopped if prefix[-1:] == (3,) else plain_logits(model, PROMPTS[0], prefix)[-1].log_softmax(-1)

    distribution = {
        tokens[:-1] if tokens[-2:] == (3, EOS) else tokens: log_prob
        for tokens, log_prob in enumerate_sequences(next_log_probs, 3).items()
    }
    inputs = padded_batch(model, PROMPTS[:1])
    support = sample(model, **inputs, k=100, max_new_tokens=3, stopping_criteria=[after_token_three])
    assert dict(zip(drawn(support)[0], support.log_probs[0].tolist(), strict=False)) == pytest.approx(
        distribution, abs=1e-4
    )


@pytest.mark.parametrize(
    ("checkpoint", "texts"),
    [
        (
            "t5_small",
            ["translate English to French: Hello.", "translate English to German: The tide is out."],
        ),
        ("smollm", ["The tide", "A list of things that wash up on the beach after a storm. " * 6]),
    ],
)
@pytest.mark.download
def test_pretrained_models_rescore(checkpoint, texts, request):
    model, tokenizer = request.getfixturevalue(checkpoint)
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    samples = sample(model, **inputs, k=3, seed=0, temperature=0.7, max_new_tokens=12)
    assert_rescores(model, tokenizer(texts).input_ids, samples, temperature=0.7, tolerance=1e-3)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ({"length_penalty": 1.0}, "length_penalty"),
        ({"num_beams": 6}, "num_beams=3"),
        ({"do_sample": True}, "do_sample"),
        ({"early_stopping": True}, "early_stopping"),
        ({"repetition_penalty": 1.2}, "repetition"),
        ({"temperature": 0.2}, "no temperature"),
        ({"top_p": 0.9}, "no top_p"),
        ({"exponential_decay_length_penalty": (1, 1.5)}, "decay"),
        ({"renormalize_logits": True}, "last"),
    ],
)
def test_processor_misuse_is_an_error(misuse, message):
    model = tiny_llama()
    settings = {"num_beams": 3, "length_penalty": 0.0, "max_new_tokens": 3} | misuse
    with pytest.raises(ValueError, match=message):
        model.generate(
            **padded_batch(model, PROMPTS), **settings, logits_processor=[StochasticBeamLogitsProcessor(3)]
        )


def test_a_processor_can_be_used_again():
    model, processors = (
        tiny_llama(),
        transformers.LogitsProcessorList([StochasticBeamLogitsProcessor(3, seed=0)]),
    )
    settings = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "max_new_tokens": 5}
    first, second = (
        model.generate(**padded_batch(model, PROMPTS), **settings, logits_processor=processors)
        for _ in range(2)
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    "inputs", ["text", [[2, 3]], torch.tensor([2, 3]), {"input_ids": torch.tensor([[2]])}]
)
def test_inputs_that_are_no_batch_of_ids_are_named(inputs):
    with pytest.raises(TypeError, match="one row per input"):
        sample(tiny_llama(), inputs, k=2)


def test_an_empty_batch_is_named():
    with pytest.raises(ValueError, match="no rows"):
        sample(tiny_t5(), torch.zeros(0, 2, dtype=torch.long), k=2)


def test_a_model_without_generate_is_named():
    model, ids = tiny_llama(), torch.tensor([[2]])
    with pytest.raises(TypeError, match=r"model\.module"):
        sample(torch.nn.DataParallel(model), ids, k=2)
    with pytest.raises(TypeError, match="LlamaModel, which has no `generate`"):
        sample(model.model, ids, k=2)
