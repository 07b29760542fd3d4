"""The arguments under which a sample's distribution can be set up again."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from sbs_decode.errors import InputError
from sbs_decode.hf.generate.arguments import call_arguments
from sbs_decode.hf.generate.settings import OFF_UNLESS_PASSED, compute_dtype, passed
from sbs_decode.samples import Samples
from sbs_decode.samples.batching import has_mixed_limits
from sbs_decode.search.noise import resolve_seed

_TF32_ROUNDING = 2**-10
SELECTION = ("distinct_by", "accept", "max_draws")


def recorded_arguments(
    model: Any,
    samples: Samples,
    inputs: Tensor | None,
    arguments: dict[str, Any],
    unused: Collection[str] = (),
) -> dict[str, Any]:
    """The caller's arguments, with the sample's settings for those left out. `unused` are not needed."""
    if samples.text_codes is not None:
        raise InputError("JSON Lines hold too little to run a model on: use a sample that `save` wrote")
    arguments = without_search_arguments(samples, arguments, "grammar", "max_expansions")
    for name in samples.settings.get("callbacks", ()):
        if name not in arguments and name not in unused:
            raise InputError(f"the sample was drawn with `{name}`, which it cannot record: pass it again")
    has_inputs = (
        inputs is not None or "encoder_outputs" in arguments or any(map(torch.is_tensor, arguments.values()))
    )
    # Only a decoder-only model that was given no prompt starts from a single token.
    if not has_inputs and (samples.prompts.shape[1] != 1 or model.config.is_encoder_decoder):
        raise InputError("a sample does not keep its inputs: pass them again, as in `**inputs`")

    names = vars(GenerationConfig()).keys() - unused
    # The recorded form of a length limit would compete with the caller's.
    for theirs, ours in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if passed(theirs, arguments):
            names.discard(ours)
    recorded = {
        name: value for name, value in (OFF_UNLESS_PASSED | samples.settings).items() if name in names
    }
    # They go into a config, since some models pass their own EOS as an argument. Only None cannot.
    config = copy.deepcopy(arguments.get("generation_config") or GenerationConfig())
    left_out = {
        name: value
        for name, value in recorded.items()
        if name not in arguments and getattr(config, name) is None
    }
    vars(config).update(left_out)
    turned_off = {
        name: None for name, value in left_out.items() if value is None and name not in OFF_UNLESS_PASSED
    }
    return call_arguments(model, inputs, arguments | turned_off | {"generation_config": config})


def check_input_count(samples: Samples, count: int) -> None:
    if count != (expected := len(samples.valid) // samples.settings.get("repeats", 1)):
        raise InputError(f"got {count} inputs, and the sample was drawn for {expected}")


def logit_rounding(model: Any) -> float:
    """The relative rounding error of the model's products."""
    rounding = torch.finfo(compute_dtype(model)).eps
    uses_tf32 = model.device.type != "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(rounding, _TF32_ROUNDING) if uses_tf32 else rounding


def without_search_arguments(samples: Samples, arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    """Let the caller reuse the arguments of `sample`, but not change the search through them."""
    if has_mixed_limits(samples):
        raise InputError(
            "this sample joins inputs with different length limits, which no one call can apply: "
            "`select` those with the same `max_length`"
        )
    k = samples.valid.shape[1]
    search = {name: samples.settings.get(name) for name in ("seed", "repeats", "strategy")}
    search |= {"k": k, "num_return_sequences": k, "conditional": samples.settings.get("conditional", False)}
    for name, recorded in search.items():
        value = arguments.get(name)
        if value is not None and (resolve_seed(value) if name == "seed" else value) != recorded:
            raise InputError(
                f"the sample was drawn with {name}={recorded!r}, which cannot change: leave it out"
            )
    return {name: value for name, value in arguments.items() if name not in (*search, *SELECTION, *others)}
