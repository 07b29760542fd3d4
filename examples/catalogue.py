"""Draw distinct items from a catalogue, by letting the model write only along a trie of their tokens.

`conditional=True` gives each item the probability that the free model writes it, divided by the total for the
catalogue. Without it each step is masked and renormalised, so an item gets all the probability of its first
tokens, even where the model meant to go on in some other way: "the Alps" lives off every place that starts
with "the".
"""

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
grammar = sbs_decode.Grammar.tokens(tokenizer.encode(f" {item}") for item in CATALOGUE)


def draw(conditional: bool) -> dict[str, float]:
    samples = sbs_decode.sample(
        model,
        torch.tensor([prompt]),
        k=len(CATALOGUE),
        seed=0,
        grammar=grammar,
        conditional=conditional,
        eos_token_id=full_stop,
    )
    # Every item is drawn, so the weights are the probabilities. With a smaller k they would not be.
    rows = zip(grammar.catalogue.lookup(samples)[0].tolist(), samples.weights()[0].tolist(), strict=True)
    return {CATALOGUE[place]: weight for place, weight in rows}


masked, conditioned = draw(conditional=False), draw(conditional=True)

print(f"{'drawn':16}{'masked':>8}{'conditioned':>13}")
for item in conditioned:
    print(f"{item:16}{masked[item]:8.3f}{conditioned[item]:13.3f}")
