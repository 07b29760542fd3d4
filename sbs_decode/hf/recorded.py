"""The arguments under which a sample's distribution can be set up again."""

import copy
import hashlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from sbs_decode.core.noise import resolve_seed
from sbs_decode.errors import InputError
from sbs_decode.hf.generate.settings import passed
from sbs_decode.samples import Samples

_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria")
# Of larger inputs, such as images, only so many evenly spaced values are read.
_DIGESTED_VALUES = 2**18


def callbacks_in(arguments: dict[str, Any]) -> dict[str, list[str]]:
    """Code is not recorded, so a sample's settings only name what a replay must be given again."""
    names = [name for name in _CALLBACKS if arguments.get(name)]
    return {"callbacks": names} if names else {}


def digest_inputs(arguments: dict[str, Any]) -> str | None:
    """A digest of the tensors among the arguments, under whichever names they were passed."""
    tensors = [value for name, value in arguments.items() if torch.is_tensor(value) and name != "seed"]
    return hashlib.sha256(b"".join(sorted(map(_digest, tensors)))).hexdigest()[:16] if tensors else None


def recorded_arguments(
    samples: Samples, inputs: Tensor | None, arguments: dict[str, Any], unused: Collection[str] = ()
) -> dict[str, Any]:
    """The caller's arguments, with the sample's settings for those left out. `unused` are not needed."""
    arguments = _without_search_arguments(samples, arguments) | ({} if inputs is None else {"inputs": inputs})
    for name in samples.settings.get("callbacks", ()):
        if name not in arguments and name not in unused:
            raise InputError(f"the sample was drawn with `{name}`, which it cannot record: pass it again")
    has_inputs = "encoder_outputs" in arguments or any(map(torch.is_tensor, arguments.values()))
    if samples.inputs_digest and not has_inputs:
        raise InputError("a sample does not keep its inputs: pass them again, as in `**inputs`")

    names = vars(GenerationConfig()).keys() - unused
    # The recorded form of a length limit would compete with the caller's.
    for theirs, ours in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if passed(theirs, arguments):
            names.discard(ours)
    recorded = {name: value for name, value in samples.settings.items() if name in names}
    if arguments.get("generation_config") is None:
        return recorded | arguments
    config = copy.deepcopy(arguments["generation_config"])
    vars(config).update({name: value for name, value in recorded.items() if getattr(config, name) is None})
    return arguments | {"generation_config": config}


def _without_search_arguments(samples: Samples, arguments: dict[str, Any]) -> dict[str, Any]:
    """Let the caller reuse the arguments of `sample`, but not change the search through them."""
    k = samples.valid.shape[1]
    search = {name: samples.settings.get(name) for name in ("seed", "repeats", "strategy")}
    search |= {"k": k, "num_return_sequences": k}
    for name, recorded in search.items():
        value = arguments.get(name)
        if value is not None and (resolve_seed(value) if name == "seed" else value) != recorded:
            raise InputError(
                f"the sample was drawn with {name}={recorded!r}, which cannot change: leave it out"
            )
    return {name: value for name, value in arguments.items() if name not in search}


def _digest(tensor: Tensor) -> bytes:
    values = tensor.detach().flatten()[:: tensor.numel() // _DIGESTED_VALUES + 1]
    return hashlib.sha256(values.cpu().double().numpy().tobytes()).digest()
