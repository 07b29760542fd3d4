"""TRL trains on our rollouts, with the gradient that their weights call for."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerCallback

from sbs_decode import rescore

pytestmark = pytest.mark.filterwarnings("ignore:You are using `rollout_func`")


@pytest.fixture(scope="module")
def grpo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vllm", None)  # TRL would take the folder tests/vllm for the package
        yield SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "grpo.py")))


@pytest.mark.parametrize("length", [1, 3], ids=["with a filler", "of several lengths"])
def test_trl_follows_the_unbiased_gradient(grpo, length, tmp_path):
    seen = {}

    def reward(prompts, completions, **columns):
        seen["prompts"], seen["rewards"] = (
            prompts,
            [text.count("3") - 0.3 * len(text) for text in completions],
        )
        return seen["rewards"]

    class KeepGradient(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **others):
            seen["gradient"] = [weight.grad.clone() for weight in model.parameters()]

    rollouts = grpo.DistinctRollouts(reward)
    options = {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "temperature": 0.7}
    trainer = grpo.build_trainer(tmp_path, rollouts, max_completion_length=length, **options)
    trainer.add_callback(KeepGradient())
    trainer.train()

    model, samples = trainer.model, rollouts.samples
    assert samples.valid.all() == (length > 1)
    inputs = trainer.processing_class(seen["prompts"][:: grpo.GROUP_SIZE], return_tensors="pt")
    loss = (
        -(samples.reinforce_coefficients(seen["rewards"]) * rescore(model, samples, **inputs)).sum(1).mean()
    )
    expected = torch.autograd.grad(loss / length, [*model.parameters()])
    assert max(each.abs().max() for each in expected) > 0.01
    torch.testing.assert_close(seen["gradient"], [*expected], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2},
        {"top_p": 0.2},
        {"min_p": 0.99},
        {"generation_kwargs": {"suppress_tokens": [0, 1, 2, 3, 4]}},
    ],
    ids=str,
)
def test_the_rollouts_follow_trls_sampling_settings(grpo, options, tmp_path):
    rollouts = grpo.DistinctRollouts(grpo.is_right)
    trainer = grpo.build_trainer(tmp_path, rollouts, max_completion_length=1, max_steps=1, **options)
    trainer.train()
    assert rollouts.samples.valid.sum(1).max() <= 2
    assert trainer.state.log_history[0]["reward"] == pytest.approx(0, abs=1e-6)


def test_a_rollout_ends_where_trl_would_end_it(grpo, tmp_path):
    rollouts = grpo.DistinctRollouts(grpo.is_right)
    trainer = grpo.build_trainer(tmp_path, rollouts, max_completion_length=3, repetition_penalty=1.5)
    trainer.model.generation_config.eos_token_id = None
    completions = rollouts.draw([digit for digit in "012" for _ in range(8)], trainer)["completion_ids"]
    assert any(len(ids) < 3 for ids in completions)
    assert rollouts.samples.settings["repetition_penalty"] == 1.5


def test_chat_prompts_go_through_trls_template(grpo, tmp_path):
    rollouts = grpo.DistinctRollouts(
        lambda completions, **columns: [len(each[0]["content"]) for each in completions]
    )
    trainer = grpo.build_trainer(tmp_path, rollouts, max_steps=1, chat_template_kwargs={"start": "5"})
    trainer.processing_class.chat_template = (
        "{{ start }}{{ messages[0].content }}{{ '4' * add_generation_prompt }}"
    )
    chats = [[{"role": "user", "content": text}] for text in ["0", "12"] * 3]
    trainer.train_dataset = grpo.Dataset.from_dict({"prompt": chats})
    trainer.train()
    assert {*map(tuple, rollouts.samples.prompts.tolist())} == {(6, 5, 0, 4), (5, 1, 2, 4)}


def test_a_rollout_without_a_reward_is_left_out_without_bias(grpo, tmp_path):
    rewards = [1.0, None, 0.0, 3.0, None, 2.0, -1.0]
    rollouts = grpo.DistinctRollouts(lambda completion_ids, **_: [rewards[ids[0]] for ids in completion_ids])
    options = {"num_generations": 3, "max_completion_length": 1, "temperature": 0.1}
    trainer, count, logged = grpo.build_trainer(tmp_path, rollouts, **options), 3000, {}
    completions = rollouts.draw(["0"] * 3 * count, trainer)["completion_ids"]
    advantages = torch.tensor(rollouts.advantages(logged.__setitem__, completion_ids=completions)).view(-1, 3)
    assert advantages.sum(1).abs().max() < 1e-4
    by_token = torch.zeros(count, 7).scatter(1, rollouts.samples.tokens[..., 0], advantages / 3)

    probs = (trainer.model(torch.tensor([[0]])).logits[0, -1].detach() / 0.1).softmax(0)
    masses = probs * torch.tensor([each is not None for each in rewards])
    values = torch.tensor([each or 0.0 for each in rewards])
    expected = masses * (masses * (values[:, None] - values)).sum(1)
    assert ((by_token.mean(0) - expected).abs() <= 4 * by_token.std(0) / count**0.5).all()
    assert logged["expected_reward"] == pytest.approx((masses @ values / masses.sum()).item(), abs=0.05)


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": name} for name in ("dapo", "grpo", "bnpo", "sapo")),
        {"scale_rewards": "group"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"entropy_coef": 0.1},
        {"generation_kwargs": {"length_penalty": 2.0}},
    ],
    ids=str,
)
def test_what_would_bias_the_gradient_is_refused_by_name(grpo, options, tmp_path):
    trainer = grpo.build_trainer(tmp_path, grpo.DistinctRollouts(grpo.is_right), **options)
    with pytest.raises(ValueError, match=next(iter(options.get("generation_kwargs", options)))):
        trainer.train()


def test_a_reward_that_would_skip_the_weights_is_refused(grpo, tmp_path):
    async def later(**columns):
        return []

    for reward in (later, [grpo.is_right]):
        with pytest.raises(TypeError, match="one plain function"):
            grpo.DistinctRollouts(reward)
    trainer = grpo.build_trainer(tmp_path, grpo.DistinctRollouts(grpo.is_right))
    trainer.reward_funcs.append(grpo.is_right)
    with pytest.raises(ValueError, match="reward_funcs"):
        trainer.train()


def test_a_split_group_is_refused(grpo, tmp_path):
    rollouts = grpo.DistinctRollouts(grpo.is_right)
    with pytest.raises(ValueError, match="whole groups"):
        rollouts.draw(["0"] * 4 + ["1"] * 4, grpo.build_trainer(tmp_path, rollouts))


@pytest.mark.slow
def test_both_learn_and_distinct_groups_have_a_signal_more_often(grpo):
    ordinary, distinct = grpo.train(None), grpo.train(grpo.DistinctRollouts(grpo.is_right))
    assert min(ordinary[2], distinct[2]) > 0.8
    assert distinct[1] == 0  # only one sequence is right
    assert sum(distinct[:2]) < sum(ordinary[:2]) / 2
