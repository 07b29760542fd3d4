"""Teach a tiny, randomly initialised language model to count, by REINFORCE without replacement."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import sbs_decode

DIGITS, LENGTH = 10, 4

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=DIGITS, eos_token_id=None, **sizes))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

prompts = torch.arange(DIGITS)[:, None]
inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
answers = (prompts + torch.arange(1, LENGTH + 1)) % DIGITS

for step in range(61):
    samples = sbs_decode.sample(model, **inputs, k=8, max_new_tokens=LENGTH)
    rewards = (samples.tokens == answers[:, None]).double().mean(-1)  # the share of digits that are right
    if step % 10 == 0:
        print(f"step {step:2}: expected reward {samples.estimate(rewards).mean().value:.3f}")

    log_probs = sbs_decode.rescore(model, samples, **inputs)
    loss = -(samples.reinforce_coefficients(rewards) * log_probs).sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
