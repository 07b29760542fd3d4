"""Distinct keys, verifiers and grammars give on an accelerator what they give on the CPU."""

import copy

import pytest
import torch
from tiny_commands import tiny_tokenizer
from toys import drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import Grammar, extend, rescore, sample

GRAMMAR = Grammar.regex("( ?[ab]){1,3}")
CATALOGUE = Grammar.tokens([[2], [2, 3], [4, 0, 2], [4, 0, 4], [3, 3]])


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (tiny_llama, {"distinct_by": len}),
        (tiny_t5, {"accept": lambda index, text: "c" in text}),
        (tiny_llama, {"grammar": GRAMMAR, "distinct_by": "text"}),
        (tiny_t5, {"grammar": GRAMMAR, "conditional": False}),
        (tiny_llama, {"grammar": CATALOGUE}),
        (tiny_t5, {"grammar": CATALOGUE, "conditional": True}),
        (tiny_llama, {"prefix_allowed_tokens_fn": lambda index, ids: [1, 2 + index], "conditional": True}),
    ],
)
def test_every_kind_of_result(build, options, device):
    results = []
    for model in (on_cpu := build(), copy.deepcopy(on_cpu).to(device)):
        inputs = padded_batch(model, [[2, 3, 4], [2]]) | options | {"tokenizer": tiny_tokenizer()}
        samples = extend(model, sample(model, **inputs, k=2, seed=0, max_new_tokens=4), **inputs, n=[1, 0])
        estimate = samples.estimate(samples.lengths)
        numbers = [
            samples.weights(),
            samples.head(1).log_masses,
            rescore(model, samples, **inputs),
            *estimate.interval,
        ]
        numbers += [samples.acceptance.value] if samples.acceptance else []
        results.append((drawn(samples.to("cpu")), [each.detach().cpu() for each in numbers]))
    assert results[1][0] == results[0][0]
    torch.testing.assert_close(results[1][1], results[0][1], atol=1e-3, rtol=0)
