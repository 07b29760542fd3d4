"""Every private name of torch and transformers that the library uses, and the two readers of stack frames.

A name that is gone raises `IncompatibleVersionError`, so an upgrade can never change a result silently.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils import _python_dispatch
from transformers import GenerationConfig, GenerationMixin, masking_utils, modeling_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import utils as generation_utils

from sbs_decode.errors import IncompatibleVersionError

TESTED_VERSIONS = "transformers 5.27.1 and torch 2.13.0"


def _missing(what: str) -> IncompatibleVersionError:
    return IncompatibleVersionError(
        f"transformers {transformers.__version__} with torch {torch.__version__} lacks {what}, which "
        f"sbs-decode relies on: install {TESTED_VERSIONS}, which are tested, or a newer sbs-decode"
    )


def _get(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _missing(f"`{name}`")
    return getattr(owner, name)


def transformers_version() -> tuple[int, ...]:
    return tuple(map(int, transformers.__version__.split(".")[:2]))


# The steps of `generate`


def prefill(model: Any, input_ids: Tensor, config: GenerationConfig, kwargs: dict[str, Any]) -> Any:
    return _get(model, "_prefill")(input_ids, config, kwargs)


def next_step_kwargs(model: Any, outputs: Any, kwargs: dict[str, Any], count: int = 1) -> dict[str, Any]:
    """The model's arguments with the new cache, and with masks and positions `count` tokens longer."""
    update = _get(model, "_update_model_kwargs_for_generation")
    counted = {} if count == 1 else {"num_new_tokens": count}  # not every model's own method takes it
    return update(outputs, kwargs, is_encoder_decoder=model.config.is_encoder_decoder, **counted)


def repeat_inputs(model: Any, input_ids: Tensor, kwargs: dict[str, Any], copies: int) -> tuple[Tensor, Any]:
    expand, is_seq2seq = _get(model, "_expand_inputs_for_generation"), model.config.is_encoder_decoder
    return expand(expand_size=copies, is_encoder_decoder=is_seq2seq, input_ids=input_ids, **kwargs)


def has_own_loop(model: Any) -> bool:
    return _overrides(model, "_sample")


def has_own_steps(model: Any) -> bool:
    """Whether the model prepares the arguments of a decoding step in its own way."""
    names = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    return any(_overrides(model, name) for name in names) or own_cache_reordering(model) is not None


def own_cache_reordering(model: Any) -> Callable[[Any, Tensor], Any] | None:
    return getattr(model, "_reorder_cache", None)


def _overrides(model: Any, name: str) -> bool:
    return name in vars(model) or getattr(type(model), name, None) is not _get(GenerationMixin, name)


def cache_names() -> list[str]:
    return _get(generation_utils, "ALL_CACHE_NAMES")


def media_names() -> tuple[str, ...]:
    """The arguments, such as images, that `generate` passes to the prefill alone."""
    return _get(generation_utils, "MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL")


def default_settings() -> dict[str, Any]:
    """What transformers fills into a generation config where neither caller nor checkpoint has a value."""
    return _get(GenerationConfig, "_get_default_generation_params")()


def is_prepared(config: Any) -> bool:
    """Whether a config is the working copy that `generate` hands to a decoding loop."""
    _get(GenerationMixin, "_prepare_special_tokens")
    return hasattr(config, "_eos_token_tensor")


def allowed_tokens_function(processor: Any) -> Callable[[int, Tensor], list[int]]:
    return _get(processor, "_prefix_allowed_tokens_fn")


# Attention


def attention_implementation(config: Any) -> str:
    return _get(config, "_attn_implementation")


def set_attention_implementation(config: Any, name: str) -> None:
    """For this config alone. The public setter would also change its sub-configs."""
    _get(config, "_attn_implementation_internal")
    vars(config)["_attn_implementation_internal"] = name


def supports_sdpa(model: Any) -> bool:
    return _get(model, "_supports_sdpa")


def calls_attention_interface(module: nn.Module) -> bool:
    """Whether a module looks its attention function up by name, with the usual eager one as default."""
    _get(modeling_utils, "ALL_ATTENTION_FUNCTIONS")
    return {"ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"} <= _names_in(type(module).forward)


@functools.cache
def _names_in(function: Any) -> set[str]:
    return set(getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ()))


@functools.cache
def tests_attention_name(kind: Any) -> bool:
    """Whether a module class compares that name with a stock one, so that another would change its result."""
    owners = (owner for owner in kind.__mro__ if owner not in transformers.PreTrainedModel.__mro__)
    functions = (inspect.unwrap(each) for owner in owners for each in vars(owner).values() if callable(each))
    for function in filter(inspect.isfunction, functions):
        code = function.__code__
        if "_attn_implementation" in code.co_names and function.__name__ != "__init__":
            groups = (each if isinstance(each, tuple | frozenset) else [each] for each in code.co_consts)
            if any(value in ("eager", "sdpa") for group in groups for value in group):
                return True
    return False


def replaceable_functions() -> list[Any]:
    """What a pass reaches through no name: the stock attention, masks and cache, and torch's active modes."""
    masks = _get(masking_utils, "ALL_MASK_ATTENTION_FUNCTIONS")
    functions = [_get(modeling_utils, "ALL_ATTENTION_FUNCTIONS")["sdpa"], masks["sdpa"], masks["eager"]]
    functions += [kind.update for kind in (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)]
    functions += [
        mode.__torch_function__ for mode in _get(torch.overrides, "_get_current_function_mode_stack")()
    ]
    modes = _get(_python_dispatch, "_get_current_dispatch_mode_stack")()
    return functions + [mode.__torch_dispatch__ for mode in modes]


def stock_attention(module: nn.Module, name: str) -> Callable[..., Any]:
    if name == "eager":
        return vars(sys.modules[type(module).forward.__module__])["eager_attention_forward"]
    return transformers.AttentionInterface()[name]


# torch's modules and kernels

# What a call can add to or replace in: PEFT and transformers register hooks as they run.
_REGISTRIES = (
    "_buffers",
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_parameters",
)


def shallow_copies(modules: list[nn.Module]) -> dict[nn.Module, nn.Module]:
    """A new tree of modules with the same tensors and hooks, in registries of its own."""
    for name in (*_REGISTRIES, "_modules"):
        _get(modules[0], name)
    copies = {module: object.__new__(type(module)) for module in modules}
    for module, duplicate in copies.items():
        state = vars(duplicate)
        state.update(vars(module))
        state.update({name: state[name].copy() for name in _REGISTRIES})
        state["_modules"] = {name: copies.get(child) for name, child in state["_modules"].items()}
    return copies


def children(module: nn.Module) -> dict[str, Any]:
    return _get(module, "_modules")


@functools.cache
def is_rms_norm(kind: Any) -> bool:
    """Whether a class has the unedited `forward` of Llama's or T5's norm, which most architectures copy."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    def code(each: Any) -> list[Any]:
        compiled = getattr(each.forward, "__code__", None)
        return [getattr(compiled, name, None) for name in ("co_code", "co_names", "co_consts")]

    if code(kind) not in (code(LlamaRMSNorm), code(T5LayerNorm)):
        return False
    norm, states = nn.Module(), torch.linspace(-1, 3, 8, device="cpu")
    vars(norm).update(weight=states, variance_epsilon=0.1)
    return torch.allclose(kind.forward(norm, states), torch.rms_norm(states, [8], states, 0.1))


def hooks(modules: Iterable[nn.Module]) -> list[Any]:
    """The forward hooks on these modules, and those on all modules."""
    names = ("_forward_hooks", "_forward_pre_hooks")
    registries = [_get(nn.modules.module, f"_global{name}") for name in names]
    registries += [_get(module, name) for module in modules for name in names]
    return [hook for registry in registries for hook in registry.values()]


def accelerate_hooks(module: nn.Module) -> list[Any]:
    hooks = [hook] if (hook := vars(module).get("_hf_hook")) else []
    for hook in hooks:
        hooks += getattr(hook, "hooks", ())
    return [method for hook in hooks for method in (hook.pre_forward, hook.post_forward)]


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return _get(module, "_forward_pre_hooks")


def is_compiled(module: nn.Module) -> bool:
    wrapped = vars(module).get("forward")
    return _get(module, "_compiled_call_impl") is not None or hasattr(wrapped, "_torchdynamo_orig_callable")


def can_be_one_graph(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    return _get(model, "_can_compile_fullgraph") and (quantizer is None or quantizer.is_compileable)


def with_static_address(buffer: Tensor) -> Tensor:
    """Let a CUDA graph write into the buffer itself, and not into a copy."""
    _get(torch._dynamo, "mark_static_address")(buffer, guard=False)
    return buffer


def many_compilations() -> AbstractContextManager[Any]:
    """Each model, batch size and bucket compiles the same function, which torch allows only a few times."""
    _get(torch._dynamo.config, "recompile_limit")
    return torch._dynamo.config.patch(recompile_limit=256)


def efficient_multiprocessors(keys: Tensor, values: Tensor) -> int:
    """Those of the card, if its memory-efficient attention takes such keys and values. Otherwise 0."""
    if not (keys.is_cuda and torch.version.cuda):
        return 0
    cuda = torch.backends.cuda
    if not cuda.can_use_efficient_attention(cuda.SDPAParams(keys, keys, values, None, 0.0, False, False)):
        return 0
    return torch.cuda.get_device_properties(keys.device).multi_processor_count


def efficient_attention(*tensors: Tensor, scale: float | None, with_totals: bool = False) -> Any:
    """The output, and the log of each softmax's total, which is 0 where all is masked and has padding.

    The public way to choose a kernel would choose it for all threads.
    """
    attend = _get(torch.ops.aten, "_scaled_dot_product_efficient_attention")
    return attend(*tensors, with_totals, scale=scale)[:2]


def has_bfloat16_instructions() -> bool:
    """Whether oneDNN may use them. It also claims support where AVX-512 merely emulates them."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16")) and _get(torch.ops.mkldnn, "_is_mkldnn_bf16_supported")()


@functools.cache
def onednn_linear() -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """oneDNN's operations that pack a weight and that multiply by one."""
    operations = torch.ops.mkldnn
    return _get(operations, "_reorder_linear_weight"), _get(operations, "_linear_pointwise").default


def fbgemm_linear() -> tuple[Callable[..., Any], Callable[..., Tensor]] | None:
    """The same for FBGEMM's float16 weights, if torch still has them. It is retiring their neighbours."""
    operations = torch.ops.quantized
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not hasattr(
        operations, "linear_prepack_fp16"
    ):
        return None
    # The public operation searches its arguments for a tracer's stand-ins in every call.
    return operations.linear_prepack_fp16, _get(operations.linear_dynamic_fp16.default, "_op")


# Stack frames


class RunningGenerate(NamedTuple):
    model: Any
    config: GenerationConfig
    processors: list[Any]
    arguments: dict[str, Any]
    """The inputs, as the caller gave them."""


def running_generate() -> RunningGenerate | None:
    """The call of `generate` that is running in this thread, which shows a logits processor none of this."""
    calls = [frame for frame in _frames() if frame.f_code.co_name == "generate"]
    stock = [frame for frame in calls if frame.f_globals is vars(generation_utils)]
    if not stock:
        return None
    model, config, processors = _locals(stock[0], "self", "generation_config", "prepared_logits_processor")
    # Models such as BLIP-2 encode their inputs before they hand over to an inner model.
    outermost = [frame for frame in calls if frame.f_globals["__name__"].startswith("transformers.")][-1]
    if (caller := outermost.f_back) and caller.f_code.co_name == "decorate_context":
        # `no_grad` still has the arguments, which the function may have replaced in its own frame.
        function, args, kwargs = _locals(caller, "func", "args", "kwargs")
        arguments = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    else:
        given = inspect.getargvalues(outermost)
        arguments = {name: given.locals[name] for name in given.args} | given.locals.get(
            given.keywords or "", {}
        )
    return RunningGenerate(model, config, processors, arguments)


def running_pipeline() -> tuple[Any, dict[str, Any]] | None:
    """If a pipeline made this call of `generate`, that pipeline and the settings that its user gave."""
    frames = [
        frame
        for frame in _frames()
        if frame.f_globals.get("__name__", "").startswith("transformers.pipelines")
    ]
    if not frames:
        return None
    code = _get(transformers.Pipeline, "forward").__code__
    frame = next((frame for frame in frames if frame.f_code is code), None)
    if frame is None:
        raise _missing("the call of `Pipeline.forward`")
    pipeline, at_call = _locals(frame, "self", "forward_params")
    at_call = at_call | (at_call.get("generate_kwargs") or {})
    return pipeline, at_call if "generation_config" in at_call else _given_when_built(pipeline) | at_call


def returns_several_outputs(pipeline: Any) -> bool:
    """The other pipelines take one row of `generate` for each input, even if it belongs to another."""
    multimodal = transformers.ImageTextToTextPipeline, transformers.AnyToAnyPipeline
    return isinstance(pipeline, transformers.TextGenerationPipeline) or (
        isinstance(pipeline, multimodal) and transformers_version() >= (5, 27)
    )


def _given_when_built(pipeline: Any) -> dict[str, Any]:
    if transformers_version() >= (5, 27) or hasattr(pipeline, "_generate_kwargs"):
        return _get(pipeline, "_generate_kwargs")
    # Older pipelines merge them with all the defaults, so they are the values that differ from those.
    defaults = default_settings()
    for config in filter(
        None, (_get(pipeline, "_default_generation_config"), pipeline.model.generation_config)
    ):
        defaults |= config.to_diff_dict()
    merged = pipeline.generation_config.to_diff_dict()
    return {name: value for name, value in merged.items() if value != defaults.get(name)}


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _locals(frame: FrameType, *names: str) -> list[Any]:
    values = frame.f_locals
    if absent := [name for name in names if name not in values]:
        raise _missing(f"the variable `{absent[0]}` in `{frame.f_code.co_qualname}`")
    return [values[name] for name in names]
