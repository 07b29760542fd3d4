"""Draw from a transformers model until enough distinct keys are valid."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.hf.constraining import Restriction, texts
from sbs_decode.hf.engine.model import ModelEngine
from sbs_decode.hf.generate.request import Request
from sbs_decode.samples import Samples
from sbs_decode.strategies.best_first import conditional_search
from sbs_decode.strategies.continuing import continue_search
from sbs_decode.strategies.distinct import Selection, draw_until_distinct
from sbs_decode.strategies.look_ahead import look_ahead_search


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
    keys: Tensor,
    k: Sequence[int],
    selection: Selection,
    restriction: Restriction,
    earlier: Samples | None = None,
) -> Samples:
    """The draws for `k[i]` keys in search i, given root keys `[inputs, repeats]`."""
    repeats, size = keys.shape[1], selection.first_round(max(k))
    text = texts(request, restriction.tokenizer)
    if constraint := restriction.constraint(request):
        engine = ModelEngine().prefill(restriction.applied_to(request), 1, repeats, "any depths")
        return conditional_search(
            engine, keys, constraint, text, selection, k, restriction.max_expansions, earlier
        )

    if earlier is not None:
        size = max(size, earlier.valid.shape[1] + 1)
    engine = ModelEngine().prefill(restriction.applied_to(request), size, repeats, "fixed beam")
    first, more = look_ahead_search(engine, keys, size), partial(continue_search, engine)
    return draw_until_distinct(first, more, text, selection, k, repeats, earlier=earlier)
