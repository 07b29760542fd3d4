"""Draw from a transformers model until enough distinct keys are accepted."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.hf.engine.model import ModelEngine
from sbs_decode.hf.generate.request import Request
from sbs_decode.samples import Samples
from sbs_decode.strategies.continuing import continue_search
from sbs_decode.strategies.distinct import Selection, Text, draw_until_distinct
from sbs_decode.strategies.look_ahead import look_ahead_search
from sbs_decode.text.decoding import TextDecoder


def check_selection(selection: Selection, strategy: Any, tokenizer: Any) -> None:
    if not selection.reads_text:
        return
    if strategy != "stochastic_beam":
        raise InputError(
            '`distinct_by` and `accept` go by the order of the draws, which only "stochastic_beam" has'
        )
    if tokenizer is None:
        raise InputError("`distinct_by` and `accept` read the text of each draw: pass `tokenizer`")


def selected_search(
    request: Request,
    keys: Tensor,
    k: Sequence[int],
    selection: Selection,
    tokenizer: Any,
    earlier: Samples | None = None,
) -> Samples:
    """The draws for `k[i]` keys in search i, given root keys `[inputs, repeats]`."""
    repeats, size = keys.shape[1], selection.first_round(max(k))
    if earlier is not None:
        size = max(size, earlier.valid.shape[1] + 1)
    engine = ModelEngine().prefill(request, size, repeats)
    first, more = look_ahead_search(engine, keys, size), partial(continue_search, engine)
    return draw_until_distinct(
        first, more, _texts(request, tokenizer), selection, k, repeats, earlier=earlier
    )


def _texts(request: Request, tokenizer: Any) -> Text:
    """Texts as `Samples.texts` will give them."""

    @cache
    def after_prompts() -> list[Any]:
        return [*map(TextDecoder(tokenizer, request.settings).after, request.prompts.tolist())]

    return lambda index, tokens: after_prompts()[index](tokens)
