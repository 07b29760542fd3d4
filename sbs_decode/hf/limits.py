"""How long a model's sequences can be, and how long they may grow when the caller does not say."""

import warnings
from typing import Any

from torch import nn

from sbs_decode.errors import PositionLimitError

DEFAULT_MAX_NEW_TOKENS = 512
_STATED_LIMITS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")
_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings", "positions_embed", "pos_encoding")


def position_limit(model: Any) -> int | None:
    """The number of positions that the config states. Many models can go on past it."""
    config = model.config.get_text_config(decoder=True)
    stated = (getattr(config, name, None) for name in _STATED_LIMITS)
    return next((limit for limit in stated if isinstance(limit, int) and limit > 0), None)


def hard_position_limit(model: Any) -> int | None:
    """The stated limit, if the decoder looks its positions up in a table that ends there."""
    decoder = model.get_decoder()
    embeddings = (name for name, module in decoder.named_modules() if isinstance(module, nn.Embedding))
    names = [*embeddings, *(name for name, _ in decoder.named_buffers())]
    return position_limit(model) if any(name.endswith(_POSITION_TABLES) for name in names) else None


def default_max_new_tokens(positions: int | None, is_encoder_decoder: bool) -> int:
    """Room for an ordinary output, but not for an endless one. Half is left for a decoder's prompt."""
    if positions is None:
        return DEFAULT_MAX_NEW_TOKENS
    return min(DEFAULT_MAX_NEW_TOKENS, positions if is_encoder_decoder else max(1, positions // 2))


def warn_of_default_limit(limit: int) -> None:
    warnings.warn(
        f"some sequences were cut off at the default limit of {limit} tokens: "
        "pass `max_new_tokens` to choose another",
        stacklevel=1,
    )


def past_the_limit(model: Any, prompt_length: int, new_tokens: int) -> PositionLimitError:
    return PositionLimitError(
        f"{type(model).__name__} has {position_limit(model)} positions, too few for a prompt of "
        f"{prompt_length} tokens and {new_tokens} new ones: shorten the prompt or lower `max_new_tokens`"
    )
