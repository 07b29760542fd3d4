"""The figures of docs/results/constraints.md: `choices` or `schema`."""

import argparse
import itertools
import json

import torch
from measuring import print_table

from sbs_decode import Grammar, sample
from sbs_decode.jobs.model import TextModel

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOLIDAY = "Last summer we went on holiday to"
PLACES = [" Italy.", " Japan.", " Spain.", " the Alps.", " New York."]
PROPERTIES = {"sentiment": {"enum": ["positive", "negative", "neutral"]}, "urgent": {"enum": ["yes", "no"]}}
REQUESTS = [
    "Classify this message as JSON with the keys sentiment and urgent: My parcel never arrived.",
    "Describe this review in JSON: The food was fine.",
]


def choices():
    text_model = TextModel.load(SMOLLM, "cpu")
    model, tokenizer = text_model.model, text_model.tokenizer
    inputs = tokenizer(HOLIDAY, return_tensors="pt")
    options = {
        "k": 5,
        "seed": 0,
        "tokenizer": tokenizer,
        "eos_token_id": tokenizer.convert_tokens_to_ids("."),
    }
    options |= {"grammar": Grammar.choice(PLACES), "distinct_by": "text"}
    masked, conditioned = (sample(model, **inputs, **options, conditional=each) for each in (False, True))
    free = {place: probability(model, tokenizer, inputs.input_ids, place) for place in PLACES}
    total = sum(free.values())
    columns = [each.group(each.texts(tokenizer))[0] for each in (masked, conditioned)]
    columns.append({place: p / total for place, p in free.items()})
    print_table(
        ["Choice", "Masked", "Conditional", "True", "Draws by rejection"],
        [
            [place.strip(), *(f"{column[place]:.4f}" for column in columns), f"{1 / free[place]:,.0f}"]
            for place in sorted(PLACES, key=free.get, reverse=True)
        ],
    )
    print(f"acceptance {conditioned.acceptance.value.item():.5f}, true {total:.5f}")
    print(f"{conditioned.expansions.item()} expansions, or {draws_to_see_all(free.values()):,.0f} draws")


@torch.no_grad()
def probability(model, tokenizer, prompt, text):
    """By brute force: a plain forward pass over every tokenisation."""
    total = 0.0
    for tokens in spellings(tokenizer.get_vocab(), "".join(tokenizer.tokenize(text))):
        logits = model(torch.cat([prompt, torch.tensor([tokens])], 1)).logits[0, -len(tokens) - 1 : -1]
        total += logits.log_softmax(-1)[range(len(tokens)), tokens].double().sum().exp().item()
    return total


def spellings(vocabulary, letters):
    if not letters:
        yield []
    for length in range(1, len(letters) + 1):
        if letters[:length] in vocabulary:
            yield from (
                [vocabulary[letters[:length]], *rest] for rest in spellings(vocabulary, letters[length:])
            )


def draws_to_see_all(probabilities):
    """The mean, by inclusion and exclusion."""
    sizes = range(1, len(probabilities) + 1)
    subsets = (subset for size in sizes for subset in itertools.combinations(probabilities, size))
    return sum((-1) ** (len(subset) + 1) / sum(subset) for subset in subsets)


def schema():
    model = TextModel.load(SMOLLM, "cpu")
    definition = {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES]}
    options = {"tokenizer": model.tokenizer, "distinct_by": json.loads}
    options["grammar"] = Grammar.json_schema(definition | {"additionalProperties": False})
    rows = []
    for request, prompt in zip(REQUESTS, model.encode(REQUESTS, chat=True), strict=True):
        samples = sample(model.model, **model.inputs([prompt]), k=6, seed=0, repeats=5, **options)
        assert samples.valid.all()
        acceptance = samples.acceptance.value
        draws = draws_to_see_all((samples.weights()[0] * acceptance[0]).tolist())
        spread = f"{acceptance.min():.4g} to {acceptance.max():.4g}"
        rows.append([request, spread, sorted(samples.expansions.tolist()), f"{draws:.1e}"])
    print_table(["Request", "P(valid)", "Expansions", "Draws by rejection"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["choices", "schema"])
    {"choices": choices, "schema": schema}[parser.parse_args().what]()
