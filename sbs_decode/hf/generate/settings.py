"""Which generation settings shape the sampled distribution, and which are refused."""

import copy
from typing import Any

import torch
from transformers import GenerationConfig

from sbs_decode.errors import UnsupportedError, UnsupportedSettingError
from sbs_decode.hf import compat
from sbs_decode.search.checks import as_python, check_temperature

# Each setting stands with the value that turns it off.
WARPERS: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "top_h": None,
    "min_p": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
# These apply only when the caller passes them. Taken from a checkpoint or from transformers' defaults,
# they would silently change every estimate.
OFF_UNLESS_PASSED = WARPERS | {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "remove_invalid_values": False,
}

# These apply from the checkpoint too.
STRUCTURAL = (
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "stop_strings",
)

# A limit, and the other spelling that transformers would prefer to it.
_SPELLINGS = {"min_length": "min_new_tokens", "max_length": "max_new_tokens"}

_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria")

_RANKS = "it steers a search for the best sequences, and a sample follows their probabilities alone"
_DRAFTS = "drafted tokens continue one sequence, and the beam holds many"
_PER_STEP = (
    "the rows of the model change at every step; use `token_log_probs`, or run the model on the result"
)

# Each option with the values that ask for nothing, the first of which is used, and why others are refused.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "length_penalty": ((1.0, 0.0), _RANKS),
    "early_stopping": ((False,), _RANKS),
    "num_beam_groups": ((1,), _RANKS),
    "diversity_penalty": ((0.0,), _RANKS),
    "penalty_alpha": ((None, 0.0), _RANKS),
    "dola_layers": ((None,), _RANKS),
    "constraints": ((None,), _RANKS),
    "force_words_ids": ((None,), _RANKS),
    "assistant_model": ((None,), _DRAFTS),
    "prompt_lookup_num_tokens": ((None,), _DRAFTS),
    "assistant_early_exit": ((None,), _DRAFTS),
    "use_mtp": ((None, False), _DRAFTS),
    "output_logits": ((False,), _PER_STEP),
    "output_attentions": ((False,), _PER_STEP),
    "output_hidden_states": ((False,), _PER_STEP),
    "streamer": ((None,), "no token is final until the search ends"),
    "max_time": ((None,), "sequences cut off by the clock follow no fixed distribution"),
    "synced_gpus": ((None, False), "under FSDP or ZeRO-3 each process would take its own steps"),
    "custom_generate": ((None,), "it would replace the search"),
    "token_healing": ((False,), "it rewrites the prompt; call `model.heal_tokens` on the prompt first"),
    "guidance_scale": (
        (None, 1.0),
        "UnbatchedClassifierFreeGuidanceLogitsProcessor keeps a cache that cannot follow the beam",
    ),
    "cache_implementation": (
        (None, "dynamic", "hybrid"),
        "the beam needs a cache whose number of rows can change",
    ),
}

NEVER_DEFAULTED = (*OFF_UNLESS_PASSED, *_REFUSED)
"""The settings that no one but the caller may set."""


def passed(name: str, arguments: dict[str, Any]) -> Any:
    """The caller's own value for a setting, given as an argument or in a `generation_config`."""
    return arguments[name] if name in arguments else getattr(arguments.get("generation_config"), name, None)


def passed_or_default(name: str, model: Any, arguments: dict[str, Any]) -> Any:
    """The caller's value, or else the checkpoint's. An argument of None turns the checkpoint's off."""
    value = passed(name, arguments)
    return _checkpoint_default(name, model) if value is None and name not in arguments else value


def has_length_limit(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether the caller or the checkpoint gives one. A copy of transformers' default is none."""
    max_length = passed_or_default("max_length", model, arguments)
    is_default = (
        passed("max_length", arguments) is None and max_length == compat.default_settings()["max_length"]
    )
    return passed_or_default("max_new_tokens", model, arguments) is not None or not (
        max_length is None or is_default
    )


def compute_dtype(model: Any) -> torch.dtype:
    """The type of the model's products, which autocast may lower, also from a wrapper around `forward`."""
    forward, kind = vars(model).get("forward"), model.device.type
    while forward is not None:
        for cell in getattr(forward, "__closure__", None) or ():
            if isinstance(cell.cell_contents, torch.autocast):
                return cell.cell_contents.fast_dtype
        forward = getattr(forward, "__wrapped__", None)
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else model.dtype


def sampler_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """The settings under which `generate` prepares one row per input and the caller's distribution."""
    _refuse_meaningless(arguments)
    known = vars(GenerationConfig())
    settings = {name: off[0] for name, (off, _) in _REFUSED.items() if name in known}
    # A checkpoint's `use_cache=False` is left over from training.
    for name, default in (OFF_UNLESS_PASSED | {"use_cache": True}).items():
        settings[name] = default if (value := passed(name, arguments)) is None else value
    check_temperature(settings["temperature"])
    settings["temperature"] = float(settings["temperature"])
    return settings | {"do_sample": True, "num_beams": 1, "num_return_sequences": 1, "output_scores": False}


def with_settings(model: Any, arguments: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Arguments for `generate` in which `settings` prevail."""
    settings = _overridden_limits(model, arguments) | settings
    others = {name: value for name, value in arguments.items() if name not in _REFUSED | settings}
    if arguments.get("generation_config") is None:
        return others | settings

    # transformers deprecates settings beside a config, so they go into a copy of it. Only None cannot:
    # it would be filled from the checkpoint.
    config = others["generation_config"] = copy.deepcopy(arguments["generation_config"])
    settings = {name: others.pop(name) for name in vars(GenerationConfig()).keys() & others.keys()} | settings
    vars(config).update(settings)
    unset = [
        name
        for name, value in settings.items()
        if value is None and _checkpoint_default(name, model) is not None
    ]
    return others | dict.fromkeys(unset)


def check_unchanged(config: GenerationConfig, settings: dict[str, Any], model: Any) -> None:
    """Refuse an override of `generate` that decodes under other settings than it was given."""
    for name in (*OFF_UNLESS_PASSED, "do_sample", "num_beams", "num_return_sequences"):
        if isinstance(settings[name], int | float | None) and getattr(config, name) != settings[name]:
            raise UnsupportedError(
                f"{type(model).__name__}.generate replaces `{name}`, so it would sample another distribution"
            )


def settings_in_force(
    config: GenerationConfig, model: Any, arguments: dict[str, Any], prompt_length: int, max_length: int
) -> dict[str, Any]:
    """The settings that shape the distribution, as arguments that bring it about again."""
    settings: dict[str, Any] = {
        "max_new_tokens": max_length - prompt_length,
        "temperature": config.temperature,
    }
    settings["dtype"] = str(compute_dtype(model)).removeprefix("torch.")
    for name, off in OFF_UNLESS_PASSED.items():
        if (value := getattr(config, name)) != off:
            settings[name] = value
    min_new_tokens = max(0, (config.min_length or 0) - prompt_length)
    if (
        min_new_tokens
        or _checkpoint_default("min_length", model)
        or _checkpoint_default("min_new_tokens", model)
    ):
        settings["min_new_tokens"] = min_new_tokens
    for name in STRUCTURAL:
        if (value := getattr(config, name)) is None:  # it may have moved into a processor or a criterion
            value = passed_or_default(name, model, arguments)
        if value is not None or _checkpoint_default(name, model) is not None:
            settings[name] = as_python(value)
    # Code is not recorded, so the settings only name what a replay must be given again.
    if callbacks := [name for name in _CALLBACKS if arguments.get(name)]:
        settings["callbacks"] = callbacks
    return copy.deepcopy(settings)


def _overridden_limits(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """A limit has two spellings, and the caller's turns off the checkpoint's other one."""
    return {
        theirs: None
        for ours, theirs in _SPELLINGS.items()
        if passed(ours, arguments) is not None
        and passed(theirs, arguments) is None
        and _checkpoint_default(theirs, model) is not None
    }


def _checkpoint_default(name: str, model: Any) -> Any:
    return getattr(getattr(model, "generation_config", None), name, None)


def _refuse_meaningless(arguments: dict[str, Any]) -> None:
    for name, (harmless, reason) in _REFUSED.items():
        value = passed(name, arguments)
        # A config may hold transformers' default of 1, but as an argument it asks for length normalisation.
        normalises = name == "length_penalty" and arguments.get(name) == 1.0
        if normalises or (value is not None and value not in harmless):
            raise UnsupportedSettingError(
                f"`{name}` cannot be used when sampling without replacement: {reason}"
            )
