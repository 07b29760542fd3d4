"""Whether a distribution that a sample is rescored under can reach sequences that the sample never could."""

import math
from collections.abc import Callable
from typing import Any

from sbs_decode.hf.generate.settings import OFF_UNLESS_PASSED, WARPERS
from sbs_decode.samples import Samples

_IsAsStrict = Callable[[Any, Any], bool]

# Settings that rule tokens out whatever the model says, each with a test of whether a value is as strict.
_FIXED_CUTS: dict[str, _IsAsStrict] = {
    "bad_words_ids": lambda old, new: all(each in (new or []) for each in old),
    "suppress_tokens": lambda old, new: set(old) <= set(new or []),
    "begin_suppress_tokens": lambda old, new: set(old) <= set(new or []),
    "min_new_tokens": lambda old, new: old <= (new or 0),
    "no_repeat_ngram_size": lambda old, new: 0 < (new or 0) <= old,
    "encoder_no_repeat_ngram_size": lambda old, new: 0 < (new or 0) <= old,
    "forced_bos_token_id": lambda old, new: old == new,
    "forced_eos_token_id": lambda old, new: old == new,
}
# Settings that cut by probability. What they keep depends on the model and on the settings before them.
_RELATIVE_CUTS: dict[str, _IsAsStrict] = {
    "top_k": lambda old, new: 0 < (new or 0) <= old,
    "top_p": lambda old, new: (new or 1) <= old,
    "min_p": lambda old, new: (new or 0) >= old,
    **{name: lambda old, new: old == new for name in ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")},
}
# Settings that change which tokens are the likeliest.
_REORDERING = (*OFF_UNLESS_PASSED.keys() - WARPERS.keys(), "sequence_bias", "callbacks", *_FIXED_CUTS)


def uncovered(samples: Samples, target: dict[str, Any], is_same_model: Callable[[], bool]) -> str | None:
    """Why the distribution under the settings `target` may have mass where the sampled one has none."""
    drawn = samples.settings
    if dropped := set(drawn.get("callbacks", ())) - {"stopping_criteria", *target.get("callbacks", ())}:
        return f"the sample was drawn with `{min(dropped)}`, and the target is without"
    if "grammar" in drawn and drawn["grammar"] != target.get("grammar"):
        return "the sample was drawn with a grammar, and the target is without it"
    for name, is_as_strict in (_FIXED_CUTS | _RELATIVE_CUTS).items():
        if _is_set(drawn, name) and not is_as_strict(drawn[name], target.get(name)):
            return (
                f"the sample was drawn with {name}={drawn[name]!r}, and the target has {target.get(name)!r}"
            )
    if target["max_new_tokens"] > drawn.get("max_new_tokens", math.inf) and samples.truncated.any():
        return f"the sample was cut off at {drawn['max_new_tokens']} tokens, and the target goes on"

    if not (cuts := [name for name in _RELATIVE_CUTS if _is_set(drawn, name)]):
        return None
    if any(target.get(name) != drawn.get(name) for name in _REORDERING) or not is_same_model():
        return f"`{cuts[0]}` keeps other tokens under the target's weights, inputs or settings"
    # Temperature leaves the order of the tokens alone, and a lower one narrows top-p and min-p.
    is_colder = target["temperature"] < drawn["temperature"] and set(cuts) <= {"top_k", "top_p", "min_p"}
    if target["temperature"] != drawn["temperature"] and cuts != ["top_k"] and not is_colder:
        return f"`{cuts[-1]}` keeps other tokens at the target's temperature"
    return None


def _is_set(settings: dict[str, Any], name: str) -> bool:
    value = settings.get(name)
    return value is not None if name.endswith("token_id") else bool(value)
