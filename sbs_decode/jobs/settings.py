"""The generation settings that a command takes from a checkpoint, unless its user sets them."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import GenerationConfig

from sbs_decode.errors import InputError
from sbs_decode.hf.generate.request import token_ids
from sbs_decode.hf.generate.settings import STRUCTURAL

MINIMA = ("min_length", "min_new_tokens")
_NAMES = (*MINIMA, "bos_token_id", *STRUCTURAL)


def settle(
    config: GenerationConfig, given: Mapping[str, Any], more_ends: Sequence[int], is_encoder_decoder: bool
) -> dict[str, Any]:
    """Leave in a checkpoint's config only the settings that are returned, so that no other can apply."""
    if unknown := given.keys() - _NAMES:
        raise InputError(f"{min(unknown)} is none of the settings {', '.join(_NAMES)}")
    settings = {name: getattr(config, name) for name in _NAMES}
    if not {*more_ends} <= {*(ends := token_ids(config.eos_token_id))}:
        settings["eos_token_id"] = [*dict.fromkeys([*ends, *more_ends])]
    if given.keys() & MINIMA:
        settings |= dict.fromkeys(MINIMA)
    settings |= given
    for name in MINIMA:
        if not isinstance(settings[name], int | None) or (settings[name] or 0) < 0:
            raise InputError(f"{name} must be a number of tokens, got {settings[name]!r}")
    # As in transformers, `min_new_tokens` prevails, and `min_length` counts the decoder's start token.
    if (length := settings.pop("min_length")) and settings["min_new_tokens"] is None:
        settings |= {"min_new_tokens": length - 1} if is_encoder_decoder else {"min_length": length}
    settings = {name: value for name, value in settings.items() if value is not None}
    vars(config).clear()  # in place, since an adapter shares it with its base model
    vars(config).update(vars(GenerationConfig()) | settings)
    return settings
