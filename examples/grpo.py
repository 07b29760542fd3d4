"""GRPO in TRL with distinct rollouts, beside ordinary sampling. A tiny random model learns to count.

It needs `pip install trl`, and uses only `rollout_func` and a reward function. TRL takes a reward less its
group's mean as the advantage. The REINFORCE coefficients of a group sum to 0, so when they are returned as
its rewards they become its advantages unchanged.
"""

import os
import tempfile

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each trainer to the Hub

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import sbs_decode

DIGITS, LENGTH, GROUP_SIZE, STEPS, SEEDS = "012345", 2, 8, 40, 5

# With these, TRL's loss has the gradient Σ advantage·∇log p. Dividing by a group's standard deviation or by
# the number of tokens, as it does by default, would bias the estimate.
UNBIASED = {"scale_rewards": "none", "loss_type": "dr_grpo"}


class DistinctRollouts:
    """Pass `draw` to `GRPOTrainer` as `rollout_func`, and `advantages` as its only reward function."""

    def __init__(self, reward):
        self.reward = reward

    def draw(self, prompts, trainer):
        args, model, tokenizer = trainer.args, trainer.model, trainer.processing_class
        k = trainer.num_generations if model.training else trainer.num_generations_eval
        # TRL repeats each prompt once for each of its rollouts.
        if prompts != [prompt for prompt in prompts[::k] for _ in range(k)]:
            raise ValueError(f"each process needs whole groups: make its batch size a multiple of {k}")
        inputs = tokenizer(prompts[::k], padding=True, padding_side="left", return_tensors="pt")
        self.samples = samples = sbs_decode.sample(
            model,
            **inputs.to(model.device),
            k=k,
            temperature=args.temperature,
            max_new_tokens=args.max_completion_length,
        )
        # A filler stays one pad token long, since TRL needs k rollouts. Its advantage is 0.
        lengths = samples.lengths.flatten().clamp(min=1).tolist()

        def unpadded(field):
            return [row[:length] for row, length in zip(field.flatten(0, 1).tolist(), lengths, strict=True)]

        return {
            "prompt_ids": tokenizer(prompts).input_ids,
            "completion_ids": unpadded(samples.tokens),
            "logprobs": unpadded(samples.token_log_probs),
        }

    def advantages(self, log_metric, **columns):
        rewards = self.reward(log_metric=log_metric, **columns)
        log_metric("expected_reward", self.samples.estimate(rewards).value.mean().item())
        k = self.samples.valid.shape[1]  # TRL averages over a group, and the coefficients are to be summed
        return (k * self.samples.reinforce_coefficients(rewards)).flatten().tolist()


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
