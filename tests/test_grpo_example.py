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
