"""What must hold on every architecture, checked against the model's own passes."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from toys import drawn

from sbs_decode import extend, rescore, sample
from sbs_decode.hf.engine import plan as engines
from sbs_decode.hf.engine.buffers import Buffers
from sbs_decode.hf.engine.masked_cache import MaskedCache
from sbs_decode.search.frontier import Frontier
from sbs_decode.search.prefixes import Trie
from sbs_decode.strategies.stochastic_beam import stochastic_beam

TOLERANCE = 1e-3


@contextmanager
def preferring(decoder):
    """Choose "pool", "masked" or "rows" wherever the model allows it."""

    def masked(prefill, rows_per_input):  # a mock would keep the caches that it is given
        return MaskedCache(prefill, rows_per_input, Buffers())

    changes = {"pool": {}, "masked": {"PoolCache": masked}, "rows": {"can_use_tree": lambda _: False}}
    with mock.patch.dict(vars(engines), changes[decoder]):
        yield


def mixing_depths():
    """Make every third open slot wait, so that even a small beam mixes depths."""

    def likely_survivors(frontier):
        places = np.flatnonzero(frontier._to_expand)
        return places[np.arange(len(places)) % 3 < 2]

    return mock.patch.object(Frontier, "_likely_survivors", likely_survivors)


def decoder_of(model, inputs, **settings):
    """The name of the class that would run a call's passes."""

    def name(engine):
        return type(getattr(engine.runner.runner, "_step", engine.runner.runner)).__name__

    return on_engine(model, inputs, name, **settings)


def scores_after(engine, trie, prefixes):
    """`[N, V]`, for (input, tokens) of any lengths."""
    nodes = np.array([[index, *trie.chains([(index, tokens)])][-1] for index, tokens in prefixes])
    found = {}
    while len(wanted := np.setdiff1d(nodes, [*found])):
        order, logits = engine.runner.logits(trie, wanted, None)
        found.update(zip(order.tolist(), engine.rules.scores(trie, order, logits), strict=True))
    return torch.stack([found[node] for node in nodes.tolist()])


def on_engine(model, inputs, function, k=3, **settings):
    """`function` of the engine that a call of `sample` builds."""
    results = []

    def strategy(engine, keys, k):
        results.append(function(engine))
        return stochastic_beam(engine, keys, k)

    sample(model, **inputs, k=k, strategy=strategy, **{"max_new_tokens": 6} | settings)
    return results[0]


def assert_any_depths_agree(model, inputs, samples, **settings):
    """The prefixes of a sample, asked for in three calls that mix their lengths, score as in the search."""
    prefixes = [
        ((index, tokens[:end]), tokens[end], float(samples.token_log_probs[index, row, end]))
        for index, sequences in enumerate(drawn(samples))
        for row, tokens in enumerate(sequences)
        for end in range(len(tokens))
    ]

    def gap(engine):
        gaps, trie = [], Trie(engine.batch_size)
        for start in (2, 0, 1):
            asked, tokens, expected = zip(*prefixes[start::3], strict=True)
            log_probs = (scores_after(engine, trie, asked) / engine.temperature).log_softmax(-1)
            gaps.append(
                (log_probs.cpu()[range(len(asked)), list(tokens)] - torch.tensor(expected)).abs().max()
            )
        return max(gaps)

    assert on_engine(model, inputs, gap, **settings) < TOLERANCE, "prefixes of mixed lengths"


def assert_extends(model, inputs, samples, **settings):
    same = {name: samples.settings[name] for name in ("seed", "max_new_tokens")}
    first = sample(model, **inputs, k=samples.valid.shape[1] - 1, **same | settings)
    longer = extend(model, first, **inputs, n=1)
    assert drawn(longer) == drawn(samples), "extend draws other rows"
    assert torch.allclose(longer.log_probs, samples.log_probs, rtol=0, atol=TOLERANCE), (
        "extend scores otherwise"
    )


def assert_rescore_and_gradient(model, inputs, samples, plain_total=None):
    """`rescore` gives `log_probs`, and the gradient of `plain_total()`, their sum from plain passes."""
    with mock.patch(
        "sbs_decode.hf.engine.forcing.is_one_pass_cheaper", return_value=False
    ):  # of so few tokens
        log_probs = rescore(model, samples, **inputs)
    gap = (log_probs - samples.log_probs).abs().max()
    assert gap < TOLERANCE, f"rescore is off by {gap:.1g}"
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    ours = torch.autograd.grad(log_probs.sum(), [*weights.values()], materialize_grads=True)
    assert any(gradient.any() for gradient in ours), "rescore has no gradient"
    if plain_total is not None:
        expected = torch.autograd.grad(plain_total(), [*weights.values()], materialize_grads=True)
        for name, gradient, wanted in zip(weights, ours, expected, strict=True):
            assert (gradient - wanted).norm() <= 0.01 * wanted.norm() + TOLERANCE, f"the gradient of {name}"


def plain_text_total(model, prompts, samples):
    """The sum of the rows' log-probabilities, from one cache-free pass over each alone."""
    total = 0
    for prompt, sequences in zip(prompts, drawn(samples), strict=True):
        for tokens in sequences:
            if model.config.is_encoder_decoder:
                start = model.generation_config.decoder_start_token_id
                ids = {"input_ids": [prompt], "decoder_input_ids": [[start, *tokens[:-1]]]}
            else:
                ids = {"input_ids": [[*prompt, *tokens[:-1]]]}
            logits = model(**{name: torch.tensor(each) for name, each in ids.items()}, use_cache=False).logits
            total = total + logits[0, -len(tokens) :].log_softmax(-1)[range(len(tokens)), list(tokens)].sum()
    return total


def plain_media_log_probs(model, inputs, samples):
    """`[B, k]`, from cache-free passes over the whole batch, for inputs that are more than token ids."""
    _, k, longest = samples.tokens.shape
    columns = []
    for row in range(k):
        tokens, sequences = samples.tokens[:, row], samples.sequences[row::k]
        if model.config.is_encoder_decoder:
            whole = {"decoder_input_ids": sequences}
        else:
            mask = inputs.get("attention_mask", torch.ones_like(samples.prompts))[
                :, : samples.prompts.shape[1]
            ]
            whole = {"input_ids": sequences, "attention_mask": F.pad(mask, (0, longest), value=1)}
            if "mm_token_type_ids" in inputs:
                whole["mm_token_type_ids"] = F.pad(inputs["mm_token_type_ids"], (0, longest))
        logits = model(**inputs | whole, use_cache=False).logits[:, -longest - 1 : -1]
        suppressed = torch.tensor(samples.settings.get("suppress_tokens") or [], dtype=torch.long)
        steps = (
            logits.index_fill(2, suppressed, -torch.inf).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        )
        columns.append(steps.masked_fill(torch.arange(longest) >= samples.lengths[:, row, None], 0).sum(1))
    return torch.stack(columns, 1).double()


def gap_to_stock_sampling(model, inputs, samples):
    """The largest difference from the log-probabilities that stock `generate` gives the same sequences."""
    gaps = []
    for row in range(samples.tokens.shape[1]):
        tokens, steps = samples.tokens[:, row], []

        def steer(ids, scores, tokens=tokens, steps=steps):
            chosen = tokens[:, len(steps), None]
            steps.append(scores.log_softmax(-1).gather(1, chosen))
            return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)

        settings = {
            "max_new_tokens": tokens.shape[1],
            "suppress_tokens": samples.settings.get("suppress_tokens"),
        }
        model.generate(
            **{name: each.clone() for name, each in inputs.items()}, logits_processor=[steer], **settings
        )
        totals = (
            torch.cat(steps, 1)
            .masked_fill(torch.arange(len(steps)) >= samples.lengths[:, row, None], 0)
            .sum(1)
        )
        gaps.append(float((totals - samples.log_probs[:, row]).abs().max()))
    return max(gaps)
