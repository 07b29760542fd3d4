"""Draw three different final answers, however many replies lead to them, and bound their probabilities."""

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

samples = sbs_decode.sample(
    model,
    **tokenizer(PROMPT, return_tensors="pt"),
    k=3,
    seed=0,
    tokenizer=tokenizer,
    distinct_by=final_answer,
    accept=lambda index, reply: final_answer(reply) is not None,
    temperature=0.7,
    max_new_tokens=16,
    eos_token_id=tokenizer.convert_tokens_to_ids([".", tokenizer.eos_token]),
)
[replies] = samples.texts(tokenizer)
answers = [*map(final_answer, replies)]

for answer, row in zip(answers, samples.records(tokenizer), strict=True):
    probability = f"{row['min_probability']:.2g} to {row['max_probability']:.2g}"
    print(f"{answer}: weight {row['weight']:.3f}, probability {probability}, as in {row['text'].strip()!r}")
low, high = (end.item() for end in samples.acceptance.interval)
print(f"{samples.draws.valid.sum()} replies drawn; P(a reply has a number) = {low:.2f} to {high:.2f}")
