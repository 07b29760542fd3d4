"""Draw from a transformers model until it has enough rows or valid keys, perhaps after earlier draws."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.hf.constraining import Restriction, texts
from sbs_decode.hf.engine.plan import planned
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.recorded import logit_rounding
from sbs_decode.samples import Samples
from sbs_decode.search.distinct import Selection
from sbs_decode.search.engine import Engine
from sbs_decode.search.tree import Tree
from sbs_decode.search.vocabulary import NextTokens
from sbs_decode.strategies.distinct import tally_for
from sbs_decode.strategies.stochastic_beam import draw_keys, draw_rows, first_tree

_FLOAT32_ROUNDING = torch.finfo(torch.float32).eps


def check_selection(
    selection: Selection, restriction: Restriction, strategy: Any = "stochastic_beam"
) -> None:
    """Refuse what can be seen to fail before the model runs."""
    if selection.reads_text and restriction.tokenizer is None:
        raise InputError("`distinct_by` and `accept` read the text of each draw: pass `tokenizer`")
    if strategy == "stochastic_beam":
        return
    if selection.reads_text:
        raise InputError(
            '`distinct_by` and `accept` go by the order of the draws, which only "stochastic_beam" has'
        )
    if restriction.is_conditional:
        raise InputError(
            'only "stochastic_beam" can be conditioned: pass `conditional=False` to mask each step'
        )


def selected_search(
    request: Request,
    noise_keys: Tensor,
    k: Sequence[int],
    selection: Selection,
    restriction: Restriction,
    earlier: Samples | None = None,
) -> Samples:
    """The draws for `k[i]` rows in search i, given root keys `[inputs, repeats]`."""
    # Code may have changed in ways that nothing here could see.
    may_go_on = earlier is not None and "callbacks" not in earlier.settings and not request.foreign_code
    constraint, repeats = restriction.constraint(request), noise_keys.shape[1]
    has_keys = selection.reads_text or constraint is not None
    size = selection.first_round(max(k)) if has_keys else max(k)
    with planned(restriction.applied_to(request), size, repeats, constraint=constraint) as engine:
        tree = (earlier and may_go_on and _earlier_tree(engine, noise_keys, earlier)) or first_tree(
            engine, noise_keys, size
        )
        tolerance = math.inf if earlier is None else 2 * rounding_of(earlier, logit_rounding(request.model))
        if not has_keys:
            return draw_rows(tree, k, tolerance)
        text = texts(request, restriction.tokenizer)
        tally = tally_for(selection, text, k, repeats, constraint is not None, earlier, restriction.fits)
        return draw_keys(tree, tally, restriction.max_expansions, tolerance)


def rounding_of(samples: Samples, logit_rounding: float) -> float:
    """How far a token's log-probability may move in another pass. A low temperature magnifies it."""
    return 3 * logit_rounding**0.5 / min(1, samples.settings["temperature"])


def _earlier_tree(engine: Engine, noise_keys: Tensor, earlier: Samples) -> Tree | None:
    """The tree of earlier draws, if the model is plainly the one that grew it. Otherwise the search repeats.

    Half precision hides small changes in its rounding, so the first step must agree as in float32.
    """
    if earlier.trail is None:
        return None
    tree = Tree.from_trail(engine, noise_keys, earlier.trail, int(earlier["vocab_size"][0]))
    order, logits = engine.runner.logits(tree.trie, tree.trie.roots, None)
    rows, first = torch.from_numpy(tree.prefixes[tree.roots]), earlier.to("cpu")
    next_tokens = NextTokens(engine.rules.scores(tree.trie, order, logits), rows, engine.temperature)
    if next_tokens.blocks.vocab_size != tree.vocab_size:
        return None
    changes = next_tokens.log_probs(rows, first.tokens[..., 0] * first.valid) - first.token_log_probs[..., 0]
    return tree if (changes[first.valid].abs() < rounding_of(earlier, _FLOAT32_ROUNDING)).all() else None
