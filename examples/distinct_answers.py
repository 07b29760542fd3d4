"""Draw three different final answers, each with its probability, however many replies lead to them."""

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

for answer, weight, reply in zip(answers, samples.weights()[0], replies, strict=True):
    print(f"{answer}: weight {weight:.3f}, as in {reply.strip()!r}")
print(
    f"{samples.draws.valid.sum()} replies drawn; P(a reply has a number) = {samples.acceptance.value[0]:.2f}"
)
