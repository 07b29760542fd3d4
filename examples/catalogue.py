"""Draw distinct items from a catalogue, by letting the model write only along a trie of their tokens.

Masking at each step is not conditioning on validity. Conditioning gives each item the probability that the
free model writes it, divided by the total for the catalogue. Masking renormalises after every token, so an
item gets all the probability of its first tokens, even where the model meant to go on in some other way:
"the Alps" below lives off every place that starts with "the". The sample is exact for the masked
distribution, and the two columns show how far that is from the conditioned one.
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


@torch.no_grad()
def free_log_prob(tokens: tuple[int, ...]) -> torch.Tensor:
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -len(tokens) :]
    return logits.log_softmax(-1)[range(len(tokens)), list(tokens)].sum()


samples = sbs_decode.sample(
    model,
    torch.tensor([prompt]),
    k=5,
    seed=0,
    prefix_allowed_tokens_fn=allowed_tokens,
    eos_token_id=full_stop,
    max_new_tokens=max(map(len, items)),
)
rows = zip(samples.tokens[0].tolist(), samples.lengths[0].tolist(), strict=True)
drawn = [items[tuple(tokens[:length])] for tokens, length in rows]
masked = dict(zip(drawn, samples.log_probs[0].exp().tolist(), strict=True))

free_log_probs = torch.stack([free_log_prob(tokens) for tokens in items])
conditioned = dict(zip(CATALOGUE, free_log_probs.softmax(0).tolist(), strict=True))

print(f"{'drawn':16}{'masked':>8}{'conditioned':>13}")
for item in drawn:
    print(f"{item:16}{masked[item]:8.3f}{conditioned[item]:13.3f}")
