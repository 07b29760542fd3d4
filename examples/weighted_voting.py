"""Vote on a final answer: distinct replies that end in the same number add up their weights."""

import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sbs_decode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Q: How many legs does a dog have?\nA: A dog has 4 legs.\nQ: How many days are in a week?\nA:"


def final_answer(reply: str) -> str | None:
    numbers = re.findall(r"\d+", reply)
    return numbers[-1] if numbers else None


model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
inputs = tokenizer(PROMPT, return_tensors="pt")

ends = tokenizer.convert_tokens_to_ids([".", tokenizer.eos_token])
samples = sbs_decode.sample(
    model, **inputs, k=12, seed=0, temperature=0.7, max_new_tokens=16, eos_token_id=ends
)
answers = [final_answer(reply) for reply in samples.texts(tokenizer)[0]]

low, high = (end[0] for end in samples.probability_bounds(answers))
for answer, weight in samples.group(answers)[0].items():
    row = answers.index(answer)
    print(f"{answer}: weight {weight:.3f}, probability {low[row]:.2g} to {high[row]:.2g}")
print(f"vote: {samples.vote(answers)[0]}")
entropy = samples.answer_entropy(answers)
print(f"entropy over answers: {entropy.low.item():.2f} to {entropy.high.item():.2f} nats")
