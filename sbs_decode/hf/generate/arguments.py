"""Read a call's arguments as their author meant them, and refuse calls that cannot give a sample."""

import copy
import sys
import weakref
from typing import Any

from torch import Tensor
from transformers import GenerationConfig
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from sbs_decode.errors import InputError, InputTypeError, UnsupportedError
from sbs_decode.hf import compat
from sbs_decode.hf.generate.prompts import with_prompts
from sbs_decode.hf.generate.settings import OFF_UNLESS_PASSED, passed, passed_or_default

_SIZES = ("num_return_sequences", "num_beams")

# For each config that has been seen, by its id, the settings that its author set.
_authored: dict[int, set[str]] = {}


def call_arguments(model: Any, inputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `generate` in which every setting counts."""
    _check_model(model)
    if isinstance(inputs, str | list | tuple) and arguments.get("tokenizer") is not None:
        inputs, arguments = None, with_prompts(model, inputs, arguments)
    arguments = arguments | ({} if inputs is None else {"inputs": inputs})
    _check_inputs(arguments)
    if (config := arguments.get("generation_config")) is not None:
        if compat.is_prepared(config):
            raise InputError(
                "`generate` has already repeated the inputs and applied its own defaults, so this cannot "
                "be its `custom_generate`: call `sample` yourself, or pass `strategy` after `install()`"
            )
        arguments["generation_config"] = _as_written(config)
    if getattr(getattr(model, "generation_config", None), "strategy", None) is not None:
        arguments = _with_own_settings(_as_written(model.generation_config), arguments)
    if isinstance(passed_or_default("forced_bos_token_id", model, arguments), list | tuple):
        raise InputError(
            "a list in `forced_bos_token_id` would let every input start with any of its tokens: to give "
            "each its own language, pass `decoder_input_ids` with a row "
            "[decoder start token, language token] per input"
        )
    return arguments


def sample_size(k: int | None, arguments: dict[str, Any]) -> int:
    """k from its three spellings, and from arguments before a config."""
    rows = arguments.get("num_return_sequences")
    if k is not None and rows not in (None, k):
        raise InputError(f"k={k} contradicts num_return_sequences={rows}")
    sizes = (k, *map(arguments.get, _SIZES), *(passed(name, arguments) for name in _SIZES))
    size = next((size for size in sizes if size is not None), None)
    if size is None:
        raise InputError("say how many sequences to draw: pass `k` to sample, or `num_beams` to generate")
    return size


def is_sharded(model: Any) -> bool:
    """Whether each forward pass gathers its weights from other processes."""
    return is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))


def check_can_run_alone(model: Any, has_seed: bool = True) -> None:
    """Refuse a model whose forward pass needs other processes, unless they will take the same steps."""
    if is_sharded(model):
        raise UnsupportedError(
            "under FSDP or DeepSpeed ZeRO-3 all processes must take the same steps, and their searches "
            "differ: gather the weights into an unsharded copy of the model, and sample from that"
        )
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    is_split = getattr(model, "tp_size", None) or any(
        isinstance(each, sharded) for each in model.parameters()
    )
    if is_split and not has_seed:
        raise UnsupportedError(
            "under tensor parallelism all processes must draw alike: give each the same `seed`"
        )


def _as_written(config: GenerationConfig) -> GenerationConfig:
    """The config without the defaults that `Seq2SeqTrainer` and the pipelines fill into it."""
    defaults = compat.default_settings()
    unset = {
        name for name, value in defaults.items() if value is not None and getattr(config, name, value) is None
    }
    if unset:
        if id(config) not in _authored:
            weakref.finalize(config, _authored.pop, id(config))
        _authored[id(config)] = defaults.keys() - unset
        return config
    written = copy.copy(config)
    for name in defaults.keys() & vars(config).keys() - _authored.get(id(config), set()):
        if getattr(config, name) == defaults[name]:
            setattr(written, name, None)
    return written


def _with_own_settings(own: GenerationConfig, arguments: dict[str, Any]) -> dict[str, Any]:
    """A model's config that names the strategy was written for it, and supplies what the call omits."""
    has_size = any(passed(name, arguments) for name in _SIZES)
    names = [*OFF_UNLESS_PASSED, "seed", *([] if has_size else _SIZES)]
    supplied = {name: getattr(own, name, None) for name in names if passed(name, arguments) is None}
    config = copy.copy(arguments.get("generation_config") or GenerationConfig())
    vars(config).update({name: value for name, value in supplied.items() if name not in arguments})
    return arguments | {"generation_config": config}


def _check_model(model: Any) -> None:
    if not hasattr(model, "generate"):
        advice = (
            "pass the model that it wraps, `model.module`"
            if hasattr(model, "module")
            else "load one with a language-modelling head, as by `AutoModelForCausalLM.from_pretrained`"
        )
        raise InputTypeError(f"the model is a {type(model).__name__}, which has no `generate`: {advice}")


def _check_inputs(arguments: dict[str, Any]) -> None:
    for name in ("inputs", "input_ids"):
        value = arguments.get(name)
        if value is not None and not (isinstance(value, Tensor) and value.ndim > 1):
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise InputTypeError(
                f"`{name}` must be a tensor with one row per input, got {found}: "
                "for texts or messages, pass them as the second argument, with `tokenizer`"
            )
        if value is not None and not len(value):
            raise InputError(f"`{name}` has no rows, so there is nothing to sample for")
