"""GRPO in TRL with distinct rollouts, beside ordinary sampling. A tiny random model learns to count.

It needs `pip install trl`, and plugs in as `rollout_func` and a reward function. TRL takes a reward less its
group's mean as the advantage. The REINFORCE coefficients of a group sum to 0, so when they are returned as
its rewards they become its advantages unchanged.
"""

import inspect
import math
import os
import tempfile

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each trainer to the Hub

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad

import sbs_decode

DIGITS, LENGTH, GROUP_SIZE, STEPS, SEEDS = "012345", 2, 8, 40, 5

# With these, TRL's loss has the gradient Σ advantage·∇log p. Other values divide by a statistic of the
# rollouts, drop some of their tokens, or add a mean over them that ignores their weights.
UNBIASED = {
    "scale_rewards": "none",
    "loss_type": "dr_grpo",
    "multi_objective_aggregation": "sum_then_normalize",
    "mask_truncated_completions": False,
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
    "beta": 0.0,
    "entropy_coef": 0.0,
    "use_adaptive_entropy": False,
    "use_vllm": False,
}


class DistinctRollouts:
    """Pass `draw` to `GRPOTrainer` as `rollout_func`, and `advantages` as its only reward function."""

    def __init__(self, reward):
        if not callable(reward) or isinstance(reward, torch.nn.Module) or inspect.iscoroutinefunction(reward):
            raise TypeError("`reward` must be one plain function, and not a list, a model or a coroutine")
        self.reward = reward

    def draw(self, prompts, trainer):
        self.check(trainer)
        model, tokenizer = trainer.model, trainer.processing_class
        k = trainer.num_generations if model.training else trainer.num_generations_eval
        # TRL repeats each prompt once for each of its rollouts.
        if prompts != [prompt for prompt in prompts[::k] for _ in range(k)]:
            raise ValueError(f"each process needs whole groups: make its batch size a multiple of {k}")
        # TRL's own method applies its chat template and its rule for BOS.
        prompt_ids, images = trainer._tokenize_prompts(prompts[::k])
        if images:
            raise ValueError("distinct rollouts take no images")
        rows = [torch.tensor(ids, device=model.device) for ids in prompt_ids]
        self.samples = samples = sbs_decode.sample(
            model,
            input_ids=pad(rows, trainer.generation_kwargs["pad_token_id"], "left"),
            attention_mask=pad([*map(torch.ones_like, rows)], 0, "left"),
            k=k,
            tokenizer=getattr(tokenizer, "tokenizer", tokenizer),  # a processor holds one
            **trainer.generation_kwargs,
        )
        # A filler stays one pad token long, since TRL needs k rollouts. Its advantage is 0.
        lengths = samples.lengths.flatten().clamp(min=1).tolist()

        def unpadded(field):
            return [row[:length] for row, length in zip(field.flatten(0, 1).tolist(), lengths, strict=True)]

        return {
            "prompt_ids": [ids for ids in prompt_ids for _ in range(k)],
            "completion_ids": unpadded(samples.tokens),
            "logprobs": unpadded(samples.token_log_probs),
        }

    def check(self, trainer):
        changes = [
            f"{name}={value!r}" for name, value in UNBIASED.items() if getattr(trainer.args, name) != value
        ]
        if changes:
            raise ValueError(f"distinct rollouts need {', '.join(changes)}, or the gradient would be biased")
        if trainer.reward_funcs != [self.advantages]:
            raise ValueError("`reward_funcs` must be `advantages` alone: sum your rewards in one function")
        if trainer.tools or trainer.environment_factories:
            raise ValueError("distinct rollouts take no `tools` or `environment_factory`")

    def advantages(self, log_metric, **columns):
        """As in TRL, a rollout whose reward is None gets no advantage and is no other's baseline."""
        samples, given = self.samples, self.reward(log_metric=log_metric, **columns)
        rewards = samples.log_probs.new_tensor([math.nan if each is None else each for each in given])
        if len(rewards) != samples.valid.numel():
            raise ValueError(f"`reward` returned {len(rewards)} rewards for {samples.valid.numel()} rollouts")
        rewards = rewards.view_as(samples.valid)
        scored, rewards = (~rewards.isnan()).to(rewards), rewards.where(~rewards.isnan(), 0.0)
        if (share := samples.estimate(scored).value.sum()) > 0:
            log_metric("expected_reward", (samples.estimate(rewards).value.sum() / share).item())
        # The mean of row i's coefficient is p_i·Σ_j p_j·(f_i - f_j), over the scored sequences j.
        coefficients = samples.reinforce_coefficients(rewards) - rewards * samples.reinforce_coefficients(
            scored
        )
        k = samples.valid.shape[1]  # TRL averages over a group, and the coefficients are to be summed
        return (k * scored * coefficients).flatten().tolist()


def is_right(completions, answer, log_metric, **columns):
    rewards = [float(text == expected) for text, expected in zip(completions, answer, strict=True)]
    groups = torch.tensor(rewards).view(-1, GROUP_SIZE)
    log_metric("all_wrong", (groups == 0).all(1).double().mean().item())
    log_metric("all_right", (groups == 1).all(1).double().mean().item())
    return rewards


def build_trainer(output_dir, rollouts=None, seed=0, **options):
    digits = Tokenizer(models.BPE({token: index for index, token in enumerate([*DIGITS, "."])}, []))
    digits.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=digits, eos_token=".", pad_token=".")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"bos_token_id": None, "eos_token_id": len(DIGITS), "pad_token_id": len(DIGITS)}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **tokens, **sizes))
    answers = [(2 * DIGITS)[start + 1 :][:LENGTH] for start in range(len(DIGITS))]
    settings = {
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": GROUP_SIZE * len(DIGITS),
        "max_completion_length": LENGTH,
        "max_steps": STEPS,
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
    }
    trainer = GRPOTrainer(
        model,
        reward_funcs=rollouts.advantages if rollouts else is_right,
        args=GRPOConfig(output_dir, seed=seed, **settings | UNBIASED | options),
        train_dataset=Dataset.from_dict({"prompt": list(DIGITS), "answer": answers}),
        processing_class=tokenizer,
        rollout_func=rollouts and rollouts.draw,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(rollouts, seed=0):
    """The shares of groups with only wrong and only right rollouts, and the reward of the last steps."""
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = build_trainer(output_dir, rollouts, seed)
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "all_wrong" in entry]
    names = ("all_wrong", "all_right", "expected_reward" if rollouts else "reward")
    wrong, right, rewards = (torch.tensor([step[name] for step in steps]) for name in names)
    return wrong.mean().item(), right.mean().item(), rewards[-5:].mean().item()


if __name__ == "__main__":
    for name, rollouts in [("ordinary", None), ("distinct", DistinctRollouts(is_right))]:
        wrong, right, reward = torch.tensor([train(rollouts, seed) for seed in range(SEEDS)]).mean(0)
        print(
            f"{name}: {wrong + right:.0%} of the groups had no learning signal "
            f"({wrong:.0%} all wrong, {right:.0%} all right), and the final reward is {reward:.2f}"
        )
