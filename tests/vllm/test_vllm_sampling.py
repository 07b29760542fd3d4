"""`sample` and `extend` on a stand-in for vLLM give the distribution that they give on its model."""

import inspect
import math
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from fake_vllm import FakeLLM, FakeVLLM
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from toy_samples import assert_unbiased
from toys import assert_follows, drawn, ordered_pair_distribution, padded_batch
from transformers import GenerationConfig

import sbs_decode
from sbs_decode.errors import (
    ChangedModelError,
    EngineError,
    InputError,
    InputTypeError,
    PositionLimitError,
    UnsupportedSettingError,
)
from sbs_decode.vllm import continuing

PROMPT = [5, 2]

pytestmark = pytest.mark.filterwarnings("ignore:some sequences were cut off")


@pytest.fixture
def llm(tiny_checkpoint, monkeypatch):
    module = SimpleNamespace(SamplingParams=dict, RequestOutputKind=SimpleNamespace(FINAL_ONLY=None))
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", module)
    return FakeLLM(FakeVLLM(*tiny_checkpoint))


@pytest.fixture
def engine(llm):
    return sbs_decode.VLLM(llm, top_log_probs=2, concurrency=8)


def outcomes(samples):
    """The first input's rows, each with its log-probability and whether it was cut off."""
    details = zip(samples.log_probs[0].tolist(), samples.truncated[0].tolist(), strict=True)
    return dict(zip(drawn(samples)[0], details, strict=False))


def all_outcomes(checkpoint, **settings):
    model, tokenizer, _ = checkpoint
    return outcomes(sbs_decode.sample(model, torch.tensor([PROMPT]), k=220, tokenizer=tokenizer, **settings))


def assert_same_outcomes(samples, expected):
    found = outcomes(samples)
    assert found.keys() == expected.keys()
    for row, (log_prob, truncated) in found.items():
        assert (log_prob, truncated) == (pytest.approx(expected[row][0], abs=1e-3), expected[row][1])
    assert samples.threshold.item() == samples.log_unsampled_mass.item() == -math.inf


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.05},
        {"temperature": 3.0, "top_k": 4},
        {"top_k": 2},
        {"top_k": 1},
        {"eos_token_id": [3, 5]},
        {"eos_token_id": None},
        {"stop_strings": "ab"},  # the prompt ends with its first letter
        {"stop_strings": ["bca", "cc", "aaa", "bbb", "ba"]},
    ],
    ids=str,
)
def test_the_whole_support_is_that_of_transformers(engine, tiny_checkpoint, settings):
    expected = all_outcomes(tiny_checkpoint, max_new_tokens=3, **settings)
    assert_same_outcomes(
        sbs_decode.sample(engine, [PROMPT], k=220, seed=0, max_new_tokens=3, **settings), expected
    )
    first = sbs_decode.sample(engine, [PROMPT], k=3, seed=0, max_new_tokens=3, **settings)
    assert_same_outcomes(sbs_decode.extend(engine, first.head(2), [PROMPT], n=218), expected)


def test_an_engines_own_limits_change_nothing(engine, llm, tiny_checkpoint, monkeypatch):
    llm.fake.max_tokens, llm.fake.max_biases = 1, 4
    monkeypatch.setattr(continuing, "_MAX_BANNED", 4)
    samples = sbs_decode.sample(engine, [PROMPT], k=220, seed=0, max_new_tokens=3, temperature=2.0)
    assert_same_outcomes(samples, all_outcomes(tiny_checkpoint, max_new_tokens=3, temperature=2.0))


@pytest.mark.parametrize("settings", [{"temperature": 0.4}, {"top_k": 3, "stop_strings": ["bc"]}], ids=str)
def test_pairs_follow_the_distribution_through_bans(engine, tiny_checkpoint, settings):
    distribution = {
        row: each[0] for row, each in all_outcomes(tiny_checkpoint, max_new_tokens=2, **settings).items()
    }
    first = sbs_decode.sample(engine, [PROMPT] * 1000, k=1, seed=0, max_new_tokens=2, **settings)
    samples = sbs_decode.extend(engine, first, [PROMPT] * 1000, n=1)
    assert_follows([*map(tuple, drawn(samples))], ordered_pair_distribution(distribution))


def with_logits(llm, logits, keeps_ties):
    """An engine that has these logits after every prefix."""
    fake = FakeVLLM(None, llm.fake.tokenizer, llm.fake.folder)
    fake.logits, fake.keeps_ties = lambda context: torch.tensor(logits).float(), keeps_ties
    return FakeLLM(fake)


@hypothesis_settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.integers(0, 2), min_size=6, max_size=6),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([0.02, 1.0]),
    st.integers(1, 3),
)
def test_top_k_with_ties_keeps_the_tokens_that_vllm_keeps(
    llm, logits, top_k, keeps_ties, temperature, listed
):
    ranked = sorted(range(6), key=lambda token: -logits[token])
    kept = (
        [each for each in ranked if logits[each] >= logits[ranked[top_k - 1]]]
        if keeps_ties
        else ranked[:top_k]
    )
    log_probs = (torch.tensor(logits)[kept] / temperature).log_softmax(0).tolist()
    expected = {(token,): (each, token != 1) for token, each in zip(kept, log_probs, strict=True)}
    engine = sbs_decode.VLLM(with_logits(llm, logits, keeps_ties), top_log_probs=listed, concurrency=2)
    arguments = {"seed": 0, "top_k": top_k, "temperature": temperature, "max_new_tokens": 1}
    assert_same_outcomes(sbs_decode.sample(engine, [PROMPT], k=7, **arguments), expected)


def test_pairs_follow_the_distribution_through_a_tied_cut(llm):
    logits = [1, 1, 3, 1, 0, 1]
    engine = sbs_decode.VLLM(with_logits(llm, logits, keeps_ties=True), top_log_probs=2)
    samples = sbs_decode.sample(engine, [PROMPT], k=2, repeats=600, seed=0, top_k=2, max_new_tokens=1)
    log_total = math.log(4 * math.e + math.e**3)
    distribution = {(token,): each - log_total for token, each in enumerate(logits) if each}
    assert_follows([*map(tuple, drawn(samples))], ordered_pair_distribution(distribution))


def test_all_forms_of_a_prompt_give_one_sample(engine, tiny_checkpoint):
    ids = [[5, 4, 5], [5, 3, 2, 5]]
    chats = [[{"role": "user", "content": text}] for text in ("ab", "ba")]
    padded = padded_batch(tiny_checkpoint[0], ids)

    def sample(*inputs, **named):
        return sbs_decode.sample(engine, *inputs, **named, k=3, seed=0, max_new_tokens=4)

    expected = sample(ids)
    assert expected.prompts.equal(padded["input_ids"])
    for samples in (sample(["cabc", "cbac"]), sample(chats), sample(padded), sample(**padded)):
        assert samples.sequences.equal(expected.sequences)
    for single in (ids[1], "cbac", chats[1]):
        assert drawn(sample(single)) == drawn(expected)[1:]


def test_one_seed_gives_every_input_and_repeat_its_own_noise(engine):
    with pytest.warns(UserWarning, match="default limit of 12"):
        samples = sbs_decode.sample(engine, ["a", "a", "b"], k=2, seed=0, repeats=2)
    assert len(set(samples.gumbels[:, 0].tolist())) == 6
    assert samples.settings["max_new_tokens"] == 12
    assert sbs_decode.sample(engine, ["b"], k=2, seed=0, repeats=2).gumbels.equal(samples.gumbels[4:])


def test_entropy_needs_no_logits(engine, tiny_checkpoint):
    exact = -sum(
        math.exp(each) * each for each, _ in all_outcomes(tiny_checkpoint, max_new_tokens=2).values()
    )
    samples = sbs_decode.sample(engine, [PROMPT], k=40, max_new_tokens=2)
    assert samples.entropy().value.item() == pytest.approx(exact, abs=1e-4)
    with pytest.raises(InputError, match="stepwise"):
        samples.entropy(estimator="stepwise")


def test_texts_can_be_distinct_accepted_and_extended(engine):
    selection = {"distinct_by": "text", "accept": lambda index, text: "c" not in text}
    samples = sbs_decode.sample(engine, ["a", "cb"], k=4, seed=0, max_new_tokens=3, **selection)
    longer = sbs_decode.extend(engine, samples, ["a", "cb"], n=[3, 0], **selection)
    assert longer.valid.sum(1).tolist() == [7, 4]
    assert longer.head(4).texts(engine.tokenizer) == samples.texts(engine.tokenizer)
    texts = longer.texts(engine.tokenizer)[0]
    assert len(set(texts)) == 7
    assert "c" not in "".join(texts)
    assert (longer.acceptance.value < 1).all()


def test_joined_length_limits_are_extended_apart_also_from_a_file(engine, tmp_path):
    parts = [sbs_decode.sample(engine, ["a"], k=2, seed=0, max_new_tokens=limit) for limit in (2, 3)]
    sbs_decode.Samples.cat(parts).save(tmp_path / "samples")
    both = sbs_decode.Samples.load(tmp_path / "samples")
    with pytest.raises(InputError, match="different length limits"):
        sbs_decode.extend(engine, both, ["a", "a"], n=1)
    longer, expected = (sbs_decode.extend(engine, each, ["a"], n=3) for each in (both.select(0), parts[0]))
    assert drawn(longer) == drawn(expected)


def test_a_joined_saved_and_selected_sample_can_be_extended(engine, tmp_path):
    parts = [
        sbs_decode.sample(engine, text, k=2, seed=seed, max_new_tokens=4)
        for seed, text in enumerate(["a", "cb"])
    ]
    sbs_decode.Samples.cat(parts).save(tmp_path / "both")
    longer = sbs_decode.extend(
        engine, sbs_decode.Samples.load(tmp_path / "both").select([1, 0]), ["cb", "a"], n=3
    )
    assert drawn(longer)[1:] == drawn(sbs_decode.extend(engine, parts[0], "a", n=3))


def test_extend_refuses_what_has_changed(engine, tiny_checkpoint):
    samples = sbs_decode.sample(engine, ["a"], k=2, seed=0, temperature=0.5)
    assert sbs_decode.extend(engine, samples, ["a"], n=1, k=2, seed=0, temperature=0.5).valid.all()
    for inputs, settings in ((["b"], {}), (["a", "a"], {}), (["a"], {"temperature": 0.6})):
        with pytest.raises(ChangedModelError):
            sbs_decode.extend(engine, samples, inputs, n=1, **settings)
    with pytest.raises(InputError, match="seed=0"):
        sbs_decode.extend(engine, samples, ["a"], n=1, seed=1)
    with pytest.raises(InputError, match="drawn from vLLM"):
        sbs_decode.extend(engine, sbs_decode.sample(tiny_checkpoint[0], torch.tensor([[2]]), k=2), ["a"], n=1)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"top_p": 0.9}, "top_p"),
        ({"min_p": 0.1}, "min_p"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"min_new_tokens": 2}, "min_new_tokens"),
        ({"max_tokens": 5}, "max_new_tokens"),
        ({"logits_processor": [print]}, "logits_processor"),
        ({"grammar": sbs_decode.Grammar.regex("a")}, "grammar"),
        ({"strategy": "systematic_beam"}, "strategy"),
        ({"temperature": 0.001}, "0.01"),
        ({"generation_config": GenerationConfig(do_sample=True, top_p=0.9)}, "top_p"),
    ],
)
def test_other_settings_are_refused_by_name(engine, settings, name):
    with pytest.raises(UnsupportedSettingError, match=name):
        sbs_decode.sample(engine, ["a"], k=2, **settings)


def test_a_checkpoints_structure_counts_and_its_sampling_defaults_do_not(engine):
    vars(engine.generation_config).update(temperature=0.2, top_p=0.3, max_new_tokens=2, suppress_tokens=[3])
    with pytest.raises(UnsupportedSettingError, match="checkpoint sets `suppress_tokens`"):
        sbs_decode.sample(engine, ["a"], k=2)
    config = GenerationConfig(do_sample=True, top_k=3)
    samples = sbs_decode.sample(engine, ["a"], k=2, suppress_tokens=None, top_p=1.0, generation_config=config)
    settings = sbs_decode.extend(engine, samples, ["a"], n=1).settings
    assert (settings["temperature"], settings["max_new_tokens"], settings["top_k"]) == (1, 2, 3)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([], InputTypeError, "list of prompts"),
        (["a", ""], InputError, "input 1 has no tokens"),
        ([[2], [6]], InputError, "input 1 holds a token outside"),
        (["a", 2.5], InputTypeError, "input 1 is not"),
        (["a" * 13], PositionLimitError, "13 tokens of input 0"),
    ],
)
def test_a_bad_prompt_is_named(engine, inputs, error, message):
    with pytest.raises(error, match=message):
        sbs_decode.sample(engine, inputs, k=2)


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logits"])
def test_another_mode_names_the_flag(llm, engine, mode):
    llm.fake.mode = mode
    for call in (lambda: sbs_decode.VLLM(llm), lambda: sbs_decode.sample(engine, ["a"], k=2)):
        with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
            call()


def test_a_key_function_may_take_the_index_of_the_input(engine):
    samples = sbs_decode.sample(
        engine, ["a", "a"], k=2, seed=0, max_draws=8, distinct_by=lambda index, text: text * index
    )
    assert samples.valid.sum(1).tolist() == [1, 2]


def test_a_failure_leaves_the_engine_idle(llm, engine, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        sbs_decode.sample(engine, ["a"] * 20, k=4, accept=lambda index, text: 1 / 0)
    assert llm.requests == {}
    with monkeypatch.context() as patch:
        patch.setattr(llm, "step", lambda: 1 / 0)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            sbs_decode.sample(engine, ["a"], k=2)
    assert llm.requests == {}
    assert sbs_decode.sample(engine, ["a"], k=2).valid.all()


def test_the_entry_points_keep_their_signatures_and_docstrings():
    for function, name in ((sbs_decode.sample, "distinct_by"), (sbs_decode.extend, "n")):
        assert name in inspect.signature(function).parameters
        assert "VLLM" in function.__doc__
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_chat_ends_with_its_turn_also_when_it_is_extended(engine):
    engine.generation_config.eos_token_id, chat = 0, [[{"role": "user", "content": "a"}]]
    samples = sbs_decode.sample(engine, chat, k=3, max_new_tokens=2)
    assert sbs_decode.extend(engine, samples, chat, n=1).settings["eos_token_id"] == [0, 1]
    assert sbs_decode.sample(engine, ["a"], k=3, max_new_tokens=2).settings["eos_token_id"] == [0]


def test_pass_at_n_is_unbiased(engine, tiny_checkpoint):
    settings = {"max_new_tokens": 2, "temperature": 0.4}
    outputs = all_outcomes(tiny_checkpoint, **settings)
    likeliest = max(outputs, key=outputs.get)
    samples = sbs_decode.sample(engine, [PROMPT], k=3, repeats=300, seed=0, **settings)
    estimate = samples.pass_at([[row != likeliest for row in rows] for rows in drawn(samples)], 3)
    assert_unbiased(estimate.value, 1 - math.exp(3 * outputs[likeliest][0]))
