"""The pass over the prompts, which also finds out how the model's attention reads its cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.cache_utils import DynamicSlidingWindowLayer

from sbs_decode.errors import IncompatibleVersionError, InputError, UnsupportedError
from sbs_decode.hf import compat
from sbs_decode.hf.engine.attention import KeysAndValues, additive, attend_own, by_key_head
from sbs_decode.hf.engine.routing import Router
from sbs_decode.hf.foreign import agrees
from sbs_decode.hf.generate.caches import is_cache
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.quirks import quirks

PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_STATELESS = (Tensor, int, float, str, list, tuple, dict, type(None))


class Read(NamedTuple):
    """An attention module's use of a cache layer."""

    layer: Any
    visible: Tensor | None
    """`[B or 1, length]`: the positions that the prompt's last token saw, or None for all."""
    query_heads: int
    key_heads: int
    has_bias: bool


class Prefill:
    """A model that has read its prompts. Decoders start from this and leave it as it is."""

    def __init__(self, request: Request) -> None:
        self.request, self.model, self.router = request, request.model, Router(request.model)
        self.batch_size = len(request.prompts)
        kwargs = _checked_kwargs(request)
        request.adapters.follow(torch.arange(self.batch_size))
        before = stored_on_modules(self.model)
        probe = _Probe(self.model, self.router)
        with probe.watching(kwargs, may_route=not request.foreign_code):
            outputs = compat.prefill(self.model, request.prompts, request.config, kwargs)

        self.logits = outputs.logits[:, -1].contiguous()
        self.kwargs = compat.next_step_kwargs(self.model, outputs, kwargs)
        """The model's arguments for the first step, with one row per input."""
        self.caches = {name: value for name, value in self.kwargs.items() if is_cache(name, value)}
        self.is_cached = bool(self.kwargs["use_cache"] and self.caches)
        self.reads = probe.reads if probe.is_plain and self.is_cached else {}
        """Filled only if every attention module took a layer's keys and values just as they were stored."""
        self.module_state = {
            place: value
            for place, value in stored_on_modules(self.model).items()
            if value is not before.get(place) and value.shape[:1] == (self.batch_size,)
        }
        self._check_can_follow()

    def _check_can_follow(self) -> None:
        for name, value in self.kwargs.items():
            if not isinstance(value, _STATELESS) and not is_cache(name, value):
                raise UnsupportedError(
                    f"{type(self.model).__name__} keeps state in `{name}`, which cannot follow a beam"
                )
            is_media = name in compat.media_names() and value is not None and len(value)
            if is_media and not self.is_cached and not self.model.config.is_encoder_decoder:
                raise InputError(f"`{name}` can be read only once per input, so it needs `use_cache=True`")


def cache_parts(cache: Any) -> list[Any]:
    """The self-attention cache and any cross-attention cache, if they are of the stock, dynamic kind."""
    parts = (
        [cache.self_attention_cache, cache.cross_attention_cache]
        if type(cache) is EncoderDecoderCache
        else [cache]
    )
    return parts if all(type(part) is DynamicCache and not part.offloading for part in parts) else []


def stored_on_modules(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Tensors held as plain attributes, where models such as RecurrentGemma keep part of their cache."""
    return {
        (module, name): value
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) is Tensor
    }


def _checked_kwargs(request: Request) -> dict[str, Any]:
    name, special = type(request.model).__name__, quirks(request.model)
    if compat.transformers_version() < special.min_transformers:
        major, minor = special.min_transformers
        raise IncompatibleVersionError(f"{name} needs transformers {major}.{minor} or later to score rightly")
    kwargs = request.model_kwargs | {"use_cache": request.model_kwargs["use_cache"] and special.can_cache}
    if not kwargs["use_cache"] and any(is_cache(*each) for each in kwargs.items()):
        raise InputError(f"{name} runs without a cache here, so it cannot take yours")
    return kwargs


class _Probe:
    """Matches what the cache returns with what the attention function is given, and checks that function."""

    def __init__(self, model: Any, router: Router) -> None:
        self.router, self.supports_sdpa = router, compat.supports_sdpa(model)
        self.returned: dict[int, tuple[Tensor, Tensor, Any]] = {}
        self.reads: dict[nn.Module, Read] = {}
        self.is_plain = True
        self._agreements: list[Tensor] = []

    @contextmanager
    def watching(self, kwargs: dict[str, Any], may_route: bool) -> Iterator[None]:
        parts = [part for value in kwargs.values() for part in cache_parts(value)]
        with ExitStack() as stack:
            if parts and self.router.modules and may_route:
                stack.enter_context(self.router(None, watch=self._see))
                for part in parts:
                    vars(part)["update"] = partial(self._update, part)
                    stack.callback(delattr, part, "update")
            yield
        self.returned.clear()
        if verdicts := self._agreements:  # one wait for the device
            self.is_plain &= bool(torch.stack([each.to(verdicts[0].device) for each in verdicts]).all())

    def _update(
        self, cache: Any, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        stored = type(cache).update(cache, keys, values, layer_idx, *args, **kwargs)
        self.returned[id(cache.layers[layer_idx])] = (*stored, cache.layers[layer_idx])
        return stored

    def _see(
        self,
        output: Tensor,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        options: Any,
    ) -> None:
        if module not in self.router.modules:
            return
        layer = next((layer for k, v, layer in self.returned.values() if k is key and v is value), None)
        # An eager function may do anything, unless SDPA can replace it or its extras come as options.
        is_known = self.supports_sdpa or any(options.get(name) is not None for name in ("softcap", "s_aux"))
        is_plain_mask = mask is None or (
            mask.ndim == 4 and mask.shape[1] == 1 and mask.shape[3] == key.shape[2]
        )
        is_only_layer = module not in self.reads or self.reads[module].layer is layer
        if type(layer) in PLAIN_LAYERS and key.ndim == 4 and is_known and is_plain_mask and is_only_layer:
            last = None if mask is None else mask[:, 0, -1]
            visible = last if last is None or last.dtype == torch.bool else last == 0
            self.reads[module] = Read(
                layer, visible, query.shape[1], key.shape[1], options.get("position_bias") is not None
            )
            self._agreements.append(_is_plain_attention(output, query, key, value, mask, options))
        else:
            self.is_plain = False


def _is_plain_attention(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """Whether our attention gives the stock output for the last token of the first prompt."""
    terms = [each[:1, :, -1:] for each in (mask, options.get("position_bias")) if each is not None]
    total = sum((additive(each, query.dtype) for each in terms), query.new_zeros(1, 1, 1, 1))
    total = by_key_head(total, key.shape[1])
    ours = attend_own(query[:1, :, -1:], KeysAndValues(key[:1], value[:1]), key.shape[1], total, options)
    # The stock function may round its scores to 16 bits, or its products to TF32.
    return agrees(ours, output[:1, -1:], max(16 * torch.finfo(output.dtype).eps, 5e-3))
