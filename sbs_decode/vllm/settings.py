"""Which generation settings vLLM can sample exactly, and why the others are refused."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from sbs_decode.errors import InputError, UnsupportedSettingError
from sbs_decode.hf.generate.settings import OFF_UNLESS_PASSED, STRUCTURAL
from sbs_decode.hf.limits import default_max_new_tokens
from sbs_decode.search.checks import as_python, check_count, check_temperature
from sbs_decode.vllm.engine import VLLM

SUPPORTED = ("temperature", "top_k", "max_new_tokens", "eos_token_id", "pad_token_id", "stop_strings")

_MIN_TEMPERATURE = 0.01
# These shape the distribution also when they come from the checkpoint.
_REFUSED_FROM_CHECKPOINT = (
    "min_length",
    "min_new_tokens",
    *(name for name in STRUCTURAL if name not in (*SUPPORTED, "decoder_start_token_id")),
)
_OFF = OFF_UNLESS_PASSED | {"min_p": 0.0, "min_length": 0, "min_new_tokens": 0, "do_sample": True}
_OFF["strategy"] = "stochastic_beam"
_MOVES_THE_CUT = "vLLM bans tokens before it cuts the distribution, so a ban would move the cut; use `top_k`"
_REASONS = {
    "top_p": _MOVES_THE_CUT,
    "min_p": _MOVES_THE_CUT,
    "max_tokens": "it is called `max_new_tokens` here",
    "max_length": "pass `max_new_tokens`",
    "stop": "it is called `stop_strings` here",
    "stop_token_ids": "it is called `eos_token_id` here",
    "n": "it is called `k` here",
    "grammar": "its search needs each step's whole distribution",
    "references": "control variates need each step's whole distribution",
    "strategy": "the other strategies need each step's whole distribution",
}


def settings_in_force(engine: VLLM, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's settings, with the checkpoint's ends and limit. An argument of None turns those off."""
    given = dict(arguments)
    if (config := given.pop("generation_config", None)) is not None:
        known = vars(GenerationConfig()).keys() - {"transformers_version", "_from_model_config"}
        unused = {"bos_token_id", "use_cache", "do_sample"}
        values = {name: getattr(config, name) for name in known - unused}
        given = {name: value for name, value in values.items() if value is not None} | given
    defaults = engine.generation_config
    for name, value in given.items():
        if name not in SUPPORTED and not _is_off(name, value):
            reason = _REASONS.get(name, f"it takes only {', '.join(SUPPORTED)}")
            raise UnsupportedSettingError(f"`{name}` cannot be used with vLLM: {reason}")
    refused = [name for name in _REFUSED_FROM_CHECKPOINT if not _is_off(name, getattr(defaults, name, None))]
    for name in refused:
        if name not in given:
            raise UnsupportedSettingError(
                f"the checkpoint sets `{name}`, which cannot be used with vLLM: pass `{name}=None`"
            )

    def value_of(name: str) -> Any:
        value: Any = given.get(name, getattr(defaults, name, None))
        return as_python(value)

    ends, stops = _as_list(value_of("eos_token_id")), _as_list(value_of("stop_strings"))
    for token in ends:
        check_count("eos_token_id", token, least=0)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(f"stop_strings must be texts that are not empty, got {stops!r}")
    if (limit := value_of("max_new_tokens")) is None:
        limit = default_max_new_tokens(engine.backend.max_length, is_encoder_decoder=False)
    check_count("max_new_tokens", limit)
    temperature = 1.0 if given.get("temperature") is None else given["temperature"]
    check_temperature(temperature)
    if temperature < _MIN_TEMPERATURE:
        raise UnsupportedSettingError(
            f"vLLM would raise a temperature of {temperature} to {_MIN_TEMPERATURE}"
        )
    pads = (value_of("pad_token_id"), engine.tokenizer.pad_token_id, *ends, 0)
    settings = {
        "max_new_tokens": int(limit),
        "temperature": float(temperature),
        "eos_token_id": ends,
        "pad_token_id": next(token for token in pads if token is not None),
    }
    if top_k := given.get("top_k"):
        check_count("top_k", top_k)
        settings["top_k"] = int(top_k)
    if stops or getattr(defaults, "stop_strings", None):
        settings["stop_strings"] = stops
    return settings | dict.fromkeys(refused)


def _is_off(name: str, value: Any) -> bool:
    is_plain = isinstance(value, int | float | str | list)
    return value is None or (is_plain and value in ([], _OFF.get(name)))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
