"""The arguments under which a sample's distribution can be set up again."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from sbs_decode.samples import Samples


def recorded_arguments(
    samples: Samples, inputs: Tensor | None, arguments: dict[str, Any], unused: Collection[str] = ()
) -> dict[str, Any]:
    """The caller's arguments, with the sample's settings for those left out. `unused` are not needed."""
    for name in samples.settings.get("callbacks", ()):
        if name not in arguments and name not in unused:
            raise ValueError(f"the sample was drawn with `{name}`, which it cannot record: pass it again")
    if inputs is not None:
        arguments = arguments | {"inputs": inputs}
    if arguments.get("generation_config") is not None:
        return arguments
    names = vars(GenerationConfig()).keys() - unused
    # The recorded form of a length limit would compete with the caller's.
    for theirs, recorded in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if theirs in arguments:
            names.discard(recorded)
    return {name: value for name, value in samples.settings.items() if name in names} | arguments
