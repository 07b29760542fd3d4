import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from toy_samples import assert_unbiased, expectation, values_of
from toys import EOS, drawn, model_distribution, padded_batch, tiny_llama, tiny_t5

from sbs_decode import extend, rescore, sample
from sbs_decode.errors import ChangedModelError, InputError

PROMPTS = [[2, 3, 4, 3, 2], [4, 2]]


def tiny_gpt2(seed=0):
    """Absolute positions, which padding must not shift, and dropout, which must be off."""
    torch.manual_seed(seed)
    tokens = {"bos_token_id": 2, "eos_token_id": EOS, "pad_token_id": 0}
    config = transformers.GPT2Config(
        vocab_size=5, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3, **tokens
    )
    return transformers.GPT2LMHeadModel(config).train()


def favour_repeats(ids, scores):
    return scores + torch.nn.functional.one_hot(ids[:, -1], scores.shape[1])


def allowed(index, ids):
    return [EOS, 2 + index]


def assert_matches(log_probs, samples):
    torch.testing.assert_close(log_probs, samples.log_probs.nan_to_num(neginf=0), rtol=0, atol=1e-4)


both_kinds = pytest.mark.parametrize("build", [tiny_llama, tiny_t5])


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5, tiny_gpt2])
@pytest.mark.parametrize(
    ("settings", "callbacks"),
    [
        ({"temperature": 0.6, "repeats": 2}, {}),
        ({"top_k": 3, "repetition_penalty": 1.5, "min_new_tokens": 2, "forced_eos_token_id": EOS}, {}),
        ({"temperature": 2.0}, {"logits_processor": [favour_repeats]}),
        ({}, {"prefix_allowed_tokens_fn": allowed}),  # which leaves fillers
    ],
)
def test_rescoring_gives_the_sampled_log_probs_and_a_gradient(build, settings, callbacks):
    model = build()
    was_training, inputs = model.training, padded_batch(model, PROMPTS) | callbacks
    samples = sample(model, **inputs, k=7, seed=0, max_new_tokens=4, **settings)
    log_probs = rescore(model, samples, **inputs)
    assert_matches(log_probs, samples)
    (samples.weights() * log_probs).sum().backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in model.parameters())
    assert {module.training for module in model.modules()} == {was_training}
    assert not any("generation" in name and callable(value) for name, value in vars(model).items())


@both_kinds
def test_the_policy_gradient_equals_a_finite_difference_of_the_enumerated_reward(build):
    model = build().double()
    embeddings = model.get_input_embeddings()  # token 0 can be drawn, so it must not be frozen as padding
    embeddings.padding_idx = None
    embeddings.weight.data[0].normal_()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=25, seed=0, temperature=0.8, max_new_tokens=2)
    coefficients = samples.reinforce_coefficients(values_of(sum, samples))
    (coefficients * rescore(model, samples, **inputs)).sum().backward()
    directions = [torch.randn_like(each) for each in model.parameters()]
    slope = sum((each.grad * step).sum() for each, step in zip(model.parameters(), directions, strict=True))

    def reward_after(distance):
        for each, step in zip(model.parameters(), directions, strict=True):
            each.data += distance * step
        return sum(expectation(sum, model_distribution(model, prompt, 2, 0.8)) for prompt in PROMPTS)

    assert slope.item() == pytest.approx((reward_after(2e-4) - reward_after(-4e-4)) / 4e-4, rel=0.01)


@both_kinds
def test_reweighting_to_a_second_model_and_temperature_is_unbiased(build):
    model, other = build(), build(seed=1)
    inputs = padded_batch(model, PROMPTS[:1])
    samples = sample(model, **inputs, k=8, seed=0, repeats=300, temperature=2.0, max_new_tokens=2)
    with torch.no_grad():
        target = rescore(other, samples, **inputs, temperature=1.5)
    assert not target.requires_grad
    distribution = model_distribution(other, PROMPTS[0], 2, 1.5)
    torch.testing.assert_close(target, values_of(distribution.get, samples), rtol=0, atol=1e-4)
    assert_unbiased(
        samples.estimate(values_of(sum, samples), target=target).value, expectation(sum, distribution)
    )


def test_a_narrower_target_rules_sequences_out():
    model = tiny_llama()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=21, seed=0, max_new_tokens=2)
    target = rescore(model, samples, **inputs, top_k=2)
    assert (target == -math.inf).any()
    assert samples.weights(target=target).sum(1).tolist() == pytest.approx([1, 1])


@both_kinds
def test_rescoring_from_embeddings(build):
    model = build()
    inputs = padded_batch(model, PROMPTS)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=4)
    assert_matches(rescore(model, samples, **inputs), samples)


def test_rescoring_a_model_that_padding_would_mislead():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    model = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=5, init_std=0.3, **sizes))
    inputs = padded_batch(model, [*PROMPTS, [3, 3, 4, 4, 3], [4]])
    samples = sample(model, **inputs, k=3, seed=0, repeats=2, max_new_tokens=4)
    assert_matches(rescore(model, samples, **inputs), samples)


def test_each_input_is_rescored_with_its_own_adapter():
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_llama(), config).eval()
    inputs = padded_batch(model, PROMPTS) | {"adapter_names": ["__base__", "default"]}
    samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=4)
    log_probs = rescore(model, samples, **inputs)
    assert_matches(log_probs, samples)
    log_probs.sum().backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


def test_the_callers_encoder_outputs_stay_usable():
    model = tiny_t5()
    batch = padded_batch(model, PROMPTS)
    inputs = {"encoder_outputs": model.encoder(**batch), "attention_mask": batch["attention_mask"]}
    samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=4)
    assert_matches(rescore(model, samples, **inputs), samples)
    assert len(inputs["encoder_outputs"].last_hidden_state) == 2


@both_kinds
@pytest.mark.parametrize("seed", [None, [3, 4]])
def test_extending_equals_asking_for_more_at_once(build, seed):
    model = build()
    inputs = padded_batch(model, PROMPTS) | {"logits_processor": [favour_repeats]}
    settings = {"temperature": 0.7, "top_k": 4, "min_new_tokens": 1, "max_new_tokens": 5, "repeats": 2}
    first = sample(model, **inputs, k=3, seed=seed, **settings)
    longer = extend(model, extend(model, first, **inputs, n=1), **inputs, n=5)
    at_once = sample(model, **inputs, k=9, seed=first.settings["seed"], **settings)
    assert longer.settings == at_once.settings
    for name in at_once.keys() - {"settings", "trail", "inputs_digest"}:
        torch.testing.assert_close(longer[name], at_once[name], atol=1e-5, rtol=0)  # float32 logits
    assert [rows[:3] for rows in drawn(longer)] == drawn(first)
    assert drawn(extend(model, longer.head(2), **inputs, n=7)) == drawn(at_once)


@both_kinds
def test_extending_with_anything_else_is_refused(build):
    model = build()
    inputs = padded_batch(model, PROMPTS)
    first = sample(model, **inputs, k=3, seed=0, max_new_tokens=4)
    for other_model, arguments in [
        (build(seed=1), inputs),
        (model, padded_batch(model, PROMPTS[::-1])),
        (model, inputs | {"temperature": 0.98}),
    ]:
        with pytest.raises(ValueError, match="the model, inputs or settings differ"):
            extend(other_model, first, **arguments, n=2)
    with pytest.raises(ValueError, match="got 1 inputs, and the sample was drawn for 2"):
        extend(model, first, **padded_batch(model, PROMPTS[:1]), n=2)


def test_what_rescoring_cannot_do_is_named():
    model = tiny_llama()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=5, seed=0, max_new_tokens=3, prefix_allowed_tokens_fn=allowed)
    with pytest.raises(ValueError, match="drawn with `prefix_allowed_tokens_fn`"):
        rescore(model, samples, **inputs)
    with pytest.raises(ValueError, match="got 1 inputs, and the sample was drawn for 2"):
        rescore(model, samples, **padded_batch(model, PROMPTS[:1]), prefix_allowed_tokens_fn=None)
    with pytest.raises(ValueError, match="3 new tokens, and the limit is 2"):
        rescore(model, samples, **inputs, prefix_allowed_tokens_fn=None, max_new_tokens=2)


def test_other_inputs_are_refused_where_rounding_would_hide_them():
    model = tiny_llama().bfloat16()
    first = sample(model, torch.tensor([[2, 3] * 30]), k=3, seed=0, max_new_tokens=4)
    with pytest.raises(ValueError, match="the model, inputs or settings differ"):
        extend(model, first, torch.tensor([[4, 3] + [2, 3] * 29]), n=1)
    assert extend(model, first, input_ids=torch.tensor([[2, 3] * 30]), n=1).valid.all()


@pytest.mark.parametrize("seed", range(5))
def test_extending_after_a_slight_change_of_half_precision_weights_is_refused(seed):
    model, ids = tiny_llama(30).bfloat16(), torch.tensor([[2, 3]])
    first = sample(model, ids, k=3, seed=seed, max_new_tokens=4)
    model.model.embed_tokens.weight.data[5 + seed] *= 1.1
    with pytest.raises(ChangedModelError):
        extend(model, first, ids, n=2)


def test_extending_under_a_changed_callback_gives_the_right_sample_or_an_error():
    def banning(token):
        return lambda index, ids: [each for each in range(8) if len(ids) < 4 or each != token]

    model, ids, outcomes = tiny_llama(8).bfloat16(), torch.tensor([[2, 3]]), set()
    for seed in range(20):
        settings = {"seed": seed, "max_new_tokens": 3, "temperature": 0.3}
        first = sample(model, ids, k=2, **settings, prefix_allowed_tokens_fn=banning(None))
        try:
            longer = extend(model, first, ids, n=3, prefix_allowed_tokens_fn=banning(seed % 8))
        except ChangedModelError:
            outcomes.add("error")
            continue
        outcomes.add("sample")
        right = sample(model, ids, k=5, **settings, prefix_allowed_tokens_fn=banning(seed % 8))
        assert drawn(longer) == drawn(right)
        assert torch.equal(longer.log_probs, right.log_probs)
    assert outcomes == {"error", "sample"}


@pytest.mark.parametrize(
    ("drawn_with", "target_with", "is_covered"),
    [
        ({"top_k": 2}, {"top_k": 0}, False),
        ({"top_k": 2}, {"top_k": 3}, False),
        ({"top_k": 3}, {"top_k": 2}, True),
        ({"top_k": 3}, {"temperature": 2.0}, True),
        ({"top_k": 3}, {"sequence_bias": [[[4], 20.0]]}, False),
        ({"top_p": 0.7}, {"temperature": 2.0}, False),
        ({"top_p": 0.7}, {"temperature": 0.5}, True),
        ({"min_p": 0.3}, {"min_p": 0.1}, False),
        ({"min_new_tokens": 2}, {"min_new_tokens": 0}, False),
        ({"suppress_tokens": [3]}, {"suppress_tokens": [3, 4]}, True),
        ({"suppress_tokens": [3]}, {"suppress_tokens": None}, False),
        ({"prefix_allowed_tokens_fn": allowed}, {"prefix_allowed_tokens_fn": None}, False),
        ({}, {"max_new_tokens": 4}, False),
        ({}, {"temperature": 3.0}, True),
    ],
)
def test_a_target_is_refused_just_when_it_reaches_further(drawn_with, target_with, is_covered):
    model, ids, base = tiny_llama(), torch.tensor([[2, 3]]), {"seed": 0, "max_new_tokens": 3}
    supports = [
        set(drawn(sample(model, ids, k=500, **base | drawn_with | changes))[0])
        for changes in ({}, target_with)
    ]
    assert (supports[1] <= supports[0]) == is_covered
    samples = sample(model, ids, k=2, **base | drawn_with)
    target = rescore(model, samples, ids, **target_with).detach().float()
    with nullcontext() if is_covered else pytest.raises(InputError, match="has mass where"):
        samples.estimate(samples.lengths, target=target)


def test_another_model_is_no_target_for_a_sample_that_was_cut_by_probability():
    ids = torch.tensor([[2, 3]])
    samples = sample(tiny_llama(), ids, k=2, seed=0, top_k=3, max_new_tokens=3)
    with pytest.raises(InputError, match="`top_k` keeps other tokens"):
        samples.weights(target=rescore(tiny_llama(seed=1), samples, ids))


def test_the_arguments_of_sample_can_be_reused_but_not_forgotten():
    model = tiny_llama()
    config = transformers.GenerationConfig(max_new_tokens=4)
    arguments = padded_batch(model, PROMPTS) | {"k": 3, "seed": 0, "generation_config": config}
    samples = sample(model, **arguments, temperature=0.5)
    assert_matches(rescore(model, samples, **arguments), samples)
    assert extend(model, samples, **arguments, n=2).valid.shape == (2, 5)
    with pytest.raises(ValueError, match="seed=0, which cannot change"):
        extend(model, samples, **arguments | {"seed": 9}, n=2)
    with pytest.raises(ValueError, match="does not keep its inputs"):
        rescore(model, samples)


def test_a_token_that_rounding_moves_across_a_cut_is_kept():
    model, ids = tiny_llama(), torch.tensor([[2, 3]])
    model.lm_head = torch.nn.Linear(16, 5)
    model.lm_head.load_state_dict(
        {"weight": torch.zeros(5, 16), "bias": torch.tensor([0, 0, 8.99999, 9, 10])}
    )
    samples = sample(model, ids, k=2, seed=0, top_k=2, max_new_tokens=1)
    model.lm_head.bias.data[2] = 9.00001
    assert_matches(rescore(model, samples, ids), samples)


def test_threads_can_rescore_one_model():
    model = tiny_t5().train()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=3)
    with ThreadPoolExecutor(2) as pool:
        for log_probs in pool.map(lambda _: rescore(model, samples, **inputs), range(40)):
            assert_matches(log_probs, samples)
    assert all(module.training for module in model.modules())
