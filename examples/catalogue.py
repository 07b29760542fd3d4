"""Draw distinct items from a catalogue, by letting the model write only along a trie of their tokens.

`conditional=True` gives each item the probability that the free model writes it, divided by the total for the
catalogue. Without it each step is masked and renormalised, so an item gets all the probability of its first
tokens, even where the model meant to go on in some other way: "the Alps" lives off every place that starts
with "the".
"""

from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sbs_decode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Last summer we went on holiday to"
CATALOGUE = ["France", "Italy", "Japan", "New Caledonia", "South Africa", "South Korea", "Spain", "the Alps"]

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer.encode(PROMPT)
full_stop = tokenizer.convert_tokens_to_ids(".")
items = {(*tokenizer.encode(f" {item}"), full_stop): item for item in CATALOGUE}

trie = defaultdict(set)
for tokens in items:
    for depth, token in enumerate(tokens):
        trie[tokens[:depth]].add(token)


def allowed_tokens(input_index: int, ids: torch.Tensor) -> list[int]:
    return list(trie[tuple(ids[len(prompt) :].tolist())])


def draw(conditional: bool) -> dict[str, float]:
    samples = sbs_decode.sample(
        model,
        torch.tensor([prompt]),
        k=len(items),
        seed=0,
        prefix_allowed_tokens_fn=allowed_tokens,
        conditional=conditional,
        eos_token_id=full_stop,
        max_new_tokens=max(map(len, items)),
    )
    # Every item is drawn, so the weights are the probabilities. With a smaller k they would not be.
    return {items[tuple(row["tokens"])]: row["weight"] for row in samples.records()}


masked, conditioned = draw(conditional=False), draw(conditional=True)

print(f"{'drawn':16}{'masked':>8}{'conditioned':>13}")
for item in conditioned:
    print(f"{item:16}{masked[item]:8.3f}{conditioned[item]:13.3f}")
