"""Pipelines pass defaults, such as a temperature of 0.7, as if the user had. A sample must not take them."""

import inspect
import sys
from typing import Any

from sbs_decode.hf.generate.settings import NEVER_DEFAULTED, passed


def without_pipeline_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """If a pipeline made this call of `generate`, keep of its settings only those that its user gave."""
    module = sys.modules.get("transformers.pipelines.base")
    frame = inspect.currentframe()
    while module and frame:
        if frame.f_code is module.Pipeline.forward.__code__:
            given = _given_when_built(frame.f_locals["self"])
            at_call = frame.f_locals["forward_params"]
            at_call = at_call | (at_call.get("generate_kwargs") or {})
            given = at_call if "generation_config" in at_call else given | at_call
            return arguments | {name: passed(name, given) for name in NEVER_DEFAULTED}
        frame = frame.f_back
    return arguments


def _given_when_built(pipeline: Any) -> dict[str, Any]:
    if hasattr(pipeline, "_generate_kwargs"):
        return pipeline._generate_kwargs
    # Older pipelines merge them with all the defaults, so they are the values that differ from those.
    shipped = pipeline.model.generation_config
    defaults = shipped._get_default_generation_params()
    for config in filter(None, (pipeline._default_generation_config, shipped)):
        defaults |= config.to_diff_dict()
    merged = pipeline.generation_config.to_diff_dict()
    return {name: value for name, value in merged.items() if value != defaults.get(name)}
