"""Every kind of result, drawn from tiny models."""

import dataclasses
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from toys import drawn, padded_batch, tiny_llama, tiny_t5
from transformers import PreTrainedTokenizerFast

from sbs_decode import Grammar, Samples, sample

PROMPTS = [[2, 3, 4, 3], [2, 4], [3], [2, 4]]  # of different lengths, and two of them equal


class Letters:
    """Tokens 3 and 4 spell the same letter."""

    def decode(self, ids, skip_special_tokens):
        return "".join(["c", "", "a", "b", "b"][token] for token in ids)


def starts_with_b(index, text):
    return text.startswith("b")


@dataclasses.dataclass
class Kind:
    build: object = tiny_llama
    settings: dict = dataclasses.field(default_factory=dict)
    functions: dict = dataclasses.field(default_factory=dict)
    """The arguments that a sample cannot record."""
    is_head: bool = False

    def __post_init__(self):
        self.model, self.repeats = self.build(), self.settings.get("repeats", 1)

    def inputs(self, prompts=PROMPTS):
        return padded_batch(self.model, prompts) | self.functions

    def inputs_of(self, searches):
        return self.inputs([PROMPTS[search // self.repeats] for search in searches])

    def draw(self, prompts=PROMPTS, k=3, **settings):
        settings = {"seed": 0, "max_new_tokens": 4} | self.settings | settings
        samples = sample(self.model, **self.inputs(prompts), k=k + self.is_head, **settings)
        return samples.head(k) if self.is_head else samples


def _under_a_grammar():
    pieces = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1, "a": 2, "b": 3, "ab": 4}, "<pad>"))
    pieces.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="<pad>", eos_token="</s>")
    return {"tokenizer": tokenizer, "grammar": Grammar.regex("(ab|b){1,3}a?")}


_BY_TEXT = {"tokenizer": Letters(), "distinct_by": "text"}
EXTENDABLE = {
    "plain": Kind(),
    "encoder-decoder": Kind(tiny_t5),
    "seed per input": Kind(settings={"seed": [5, 6, 7, 2**63 + 1]}, is_head=True),
    "repeats": Kind(settings={"repeats": 2}),
    "head of repeats": Kind(settings={"repeats": 2}, is_head=True),
    "fillers": Kind(settings={"top_k": 2, "max_new_tokens": 1}),
    "callbacks": Kind(functions={"prefix_allowed_tokens_fn": lambda index, ids: [1, 3, 4]}),
    "distinct": Kind(settings={"repeats": 2}, functions=_BY_TEXT),
    "conditional": Kind(functions=_under_a_grammar()),
    "masked": Kind(settings={"conditional": False}, functions=_under_a_grammar()),
    "accepted": Kind(tiny_t5, functions=_BY_TEXT | {"accept": starts_with_b}),
}
KINDS = EXTENDABLE | {
    name: Kind(settings={"strategy": name}) for name in ("systematic_beam", "conditional_poisson_beam")
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
every_extendable_kind = pytest.mark.parametrize("kind", EXTENDABLE.values(), ids=EXTENDABLE)


def with_every_field():
    """A sample in which no field is None, whether or not any one search sets them all."""
    samples = KINDS["plain"].draw()
    shapes = {"token": samples.tokens.shape, "row": samples.valid.shape, "input": samples.valid.shape[:1]}
    missing = [field for field in dataclasses.fields(Samples) if field.name not in {*samples, "draws"}]
    samples = replace(samples, **{field.name: torch.rand(shapes[field.metadata["per"]]) for field in missing})
    return replace(samples, draws=samples)


def assert_identical(one, other, ignore=()):
    assert one.keys() == other.keys()
    for name in one.keys() - {*ignore}:
        if name == "settings":
            assert one.settings == other.settings
        elif name == "draws":
            assert_identical(one.draws, other.draws, ignore)
        else:
            torch.testing.assert_close(one[name], other[name], atol=0, rtol=0, msg=name)


def assert_same_draws(one, other):
    """The same sequences with the same weights, up to the model's rounding in another batch."""
    assert (drawn(one), drawn(one.draws or one)) == (drawn(other), drawn(other.draws or other))
    weights = [each.weights()[each.valid] for each in (one, other)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
