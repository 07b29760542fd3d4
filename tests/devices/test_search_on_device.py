"""On an accelerator, every way in gives what it gives on the CPU."""

import copy

import pytest
import stand_in
import torch
from accelerate import dispatch_model
from architecture_checks import assert_any_depths_agree, decoder_of
from tiny_commands import letter_tokenizer, tiny_tokenizer
from tiny_models import observe, random_prompts, tiny_model
from toys import EOS, drawn, markov_model, padded_batch, random_logits, tiny_llama
from transformers import AutoModelForSeq2SeqLM

from sbs_decode import (
    SequenceModel,
    StochasticBeamLogitsProcessor,
    expected_score,
    extend,
    minimum_bayes_risk,
    rescore,
    sample,
    stochastic_beam_search,
)
from sbs_decode.errors import PositionLimitError, UndefinedDistributionError

SEQ2SEQ = ("t5", "marian", "m2m_100")
SETTINGS = {"k": 4, "seed": 0, "max_new_tokens": 7}


def on_both(model_type, device, lengths=(2, 5), **options):
    """A model and its inputs on the CPU, and the same on the device."""
    options |= {"auto_class": AutoModelForSeq2SeqLM} if model_type in SEQ2SEQ else {}
    model = tiny_model(model_type, **options)
    model.set_experts_implementation("eager")  # the others pick kernels that the CPU lacks
    return [
        (each, padded_batch(each, random_prompts(*lengths)))
        for each in (model, copy.deepcopy(model).to(device))
    ]


def assert_same(ours, expected):
    ours = ours.to("cpu")
    assert drawn(ours) == drawn(expected)
    for name in expected.keys() - {"settings", "trail"}:
        torch.testing.assert_close(ours[name], expected[name], atol=1e-3, rtol=0, msg=name)


def assert_agree(pairs, **settings):
    expected, ours = (sample(model, **inputs, **SETTINGS | settings) for model, inputs in pairs)
    assert ours.sequences.device == pairs[1][0].device
    assert_same(ours, expected)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "lfm2", "bart", *SEQ2SEQ])
def test_architectures(model_type, device):
    assert_agree(on_both(model_type, device))


@pytest.mark.parametrize(("model_type", "options"), [("t5", {}), ("mistral", {"sliding_window": 8})])
def test_a_search_that_outgrows_its_buffers(model_type, options, device):
    assert_agree(on_both(model_type, device, **options), max_new_tokens=70, min_new_tokens=66)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.4, "top_k": 9, "top_p": 0.9, "min_p": 0.01},
        {"bad_words_ids": [[5]], "suppress_tokens": [7], "forced_eos_token_id": EOS, "min_new_tokens": 2},
        {"eos_token_id": [*range(3, 30)]},
        {"k": 60, "max_new_tokens": 1},
        {"repetition_penalty": 1.5, "bad_words_ids": [[5, 6]]},
        {"prefix_allowed_tokens_fn": lambda index, ids: [EOS, 4, 5 + index]},
        {
            "logits_processor": [lambda ids, scores: scores * 2],
            "stopping_criteria": [lambda ids, _: ids[:, -1] > 40],
        },
        {"repeats": 3},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1, "repeats": 2},
        {"exponential_decay_length_penalty": (2, 1.5), "eta_cutoff": 0.02, "no_repeat_ngram_size": 2},
        {"stop_strings": ["a", "fb"], "tokenizer": letter_tokenizer(), "suppress_tokens": [*range(8, 48)]},
        {"k": 300, "max_new_tokens": 3},
        {"strategy": "systematic_beam"},
        {"strategy": "conditional_poisson_beam", "max_new_tokens": 3},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_settings(settings, device):
    assert_agree(on_both("llama", device), **settings)


def test_a_penalty_on_each_source(device):
    assert_agree(on_both("t5", device), encoder_repetition_penalty=3.0, repetition_penalty=2.0)


def test_a_wide_beam_shares_a_long_prompt(device):
    assert_agree(on_both("llama", device, (66, 70)), repeats=70, max_new_tokens=3)


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_sample_from_either_device_is_extended_and_rescored_on_the_other(model_type, device):
    pairs = on_both(model_type, device)
    expected = sample(pairs[0][0], **pairs[0][1], **SETTINGS | {"k": 6})
    for (model, inputs), (other, other_inputs) in (pairs, pairs[::-1], pairs[1:] * 2):
        first = sample(model, **inputs, **SETTINGS)
        assert_same(extend(other, first, **other_inputs, n=2), expected)
        log_probs = rescore(other, first, **other_inputs)
        torch.testing.assert_close(log_probs.cpu(), first.log_probs.cpu(), atol=1e-4, rtol=0)
    (first.reinforce_coefficients(first.lengths) * log_probs).sum().backward()
    assert all(weight.grad.cpu().any() for name, weight in other.named_parameters() if "shared" not in name)


def test_estimates(device):
    def results(samples):
        texts = [[str(tokens) for tokens in row] for row in drawn(samples)]
        values = samples.sequences[:, -1].view_as(samples.valid)
        estimates = [samples.estimate(values, method) for method in (None, "importance", "normalized")]
        estimates += [samples.entropy(), samples.head(2).estimate([0.0, 1.0] * 2).mean()]
        estimates += [samples.estimate(samples.truncated, target=samples.log_probs - 1)]
        numbers = [each.cpu() for estimate in estimates for each in (estimate.value, *estimate.interval)]
        choices = [decision.row for decision in minimum_bayes_risk(samples, texts)]
        return (
            numbers,
            [end.cpu() for end in (*samples.answer_entropy(texts), *samples.probability_bounds(texts))],
            choices,
            samples.select(1).weights().cpu(),
        )

    expected, ours = (
        results(sample(model, **inputs, **SETTINGS)) for model, inputs in on_both("llama", device)
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


def test_control_variates(device):
    tokenizer, references = tiny_tokenizer(), ["a b b a", ["b a", "b b b"]]

    def results(model, inputs):
        samples = sample(model, **inputs, **SETTINGS, references=references, tokenizer=tokenizer)
        texts = samples.to("cpu").texts(tokenizer)
        estimates = [expected_score(samples, texts, references, metric) for metric in ("bleu", "chrf")]
        assert all(estimate.has_control_variate for estimate in estimates)
        estimates.append(samples.estimate(samples.lengths, controls=samples.free_controls()))
        numbers = [each for estimate in estimates for each in (estimate.value, *estimate.interval)]
        return [each.cpu() for each in (*numbers, samples.reference_probs)]

    expected, ours = (results(*pair) for pair in on_both("llama", device))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


def test_the_logits_processor(device):
    _, (model, inputs) = on_both("llama", device)
    beam = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 0.0, "max_new_tokens": 7}
    ids = model.generate(**inputs, **beam, logits_processor=[StochasticBeamLogitsProcessor(4, seed=0)])
    assert torch.equal(ids.cpu(), sample(model, **inputs, **SETTINGS).sequences.cpu())


def test_prefixes_of_any_lengths(device):
    (model, inputs), on_device = on_both("t5", device)
    assert decoder_of(*on_device) == "TreeRunner"
    assert_any_depths_agree(*on_device, sample(model, **inputs, **SETTINGS | {"max_new_tokens": 6}))


def test_a_sequence_model():
    logits = random_logits(7)
    with stand_in.running():
        chain = markov_model(logits.to("acc:0"), 5)
        ours = stochastic_beam_search(
            SequenceModel(chain.step, chain.is_finished, 5, device=torch.device("acc:0")), 4, 0
        )
        assert_same(ours, stochastic_beam_search(markov_model(logits, 5), 4, 0))


def test_nan_in_one_input_names_it_and_the_step(device):
    model, calls = tiny_llama(12, eos_token_id=None).to(device), []

    def spoil(module, inputs, logits):
        calls.append(len(logits))
        is_second = torch.arange(len(logits), device=device) == len(logits) - 1
        return logits.masked_fill(is_second[:, None, None], torch.nan) if len(calls) == 3 else logits

    observe(model.lm_head, spoil)
    with pytest.raises(UndefinedDistributionError, match=r"input 1 .* step 2.*NaN"):
        sample(model, **padded_batch(model, [[3], [4]]), **SETTINGS | {"k": 1})


def test_the_last_learned_position_is_not_passed(device):
    model, looked_up = tiny_model("gpt2", n_positions=8).to(device), []
    observe(model.transformer.wpe, before=True, hook=lambda _, inputs: looked_up.append(int(inputs[0].max())))
    with pytest.raises(PositionLimitError, match="has 8 positions"):
        sample(model, **padded_batch(model, random_prompts(6)), **SETTINGS)
    assert max(looked_up) == 7


@pytest.mark.parametrize(
    ("model_type", "lengths", "settings"),
    [
        ("llama", (2, 5), {}),
        ("llama", (2, 5), {"repetition_penalty": 1.5}),
        ("llama", (66, 70), {"repeats": 70, "max_new_tokens": 3}),
        ("t5", (2, 5), {}),
        ("minimax", (2, 5), {}),
        ("jamba", (2, 5), {}),
    ],
)
def test_a_model_split_over_two_devices(model_type, lengths, settings):
    with stand_in.running():
        (model, inputs), (split, on_first) = on_both(model_type, "acc:0", lengths)
        second = "decoder.block.1" if model_type == "t5" else "model.layers.1"
        leaves = [
            name for name, module in split.named_modules() if name.count(".") == 2 and name[-1].isdigit()
        ]
        others = [name for name, module in split.named_modules() if not [*module.children()]]
        places = dict.fromkeys(
            leaves + [each for each in others if not each.startswith(tuple(leaves))], "acc:0"
        )
        dispatch_model(split, places | {second: "acc:1"}, skip_keys=["cache", "past_key_values"])
        assert next(split.get_submodule(second).parameters()).device.index == 1
        ours = sample(split, **on_first, **SETTINGS | settings)
        assert_same(ours, sample(model, **inputs, **SETTINGS | settings))
