"""A decoding step of Llama's and T5's layers in half the operations, for a CPU and after `optimize`."""

import copy
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from sbs_decode.hf import compat
from sbs_decode.hf.engine.linear import Part
from sbs_decode.hf.engine.norm import RmsNorm
from sbs_decode.hf.engine.pool_cache import PoolLayer
from sbs_decode.hf.engine.products import arithmetic
from sbs_decode.hf.foreign import agrees
from sbs_decode.hf.quirks import layer_family


def fuse_layers(clones: list[nn.Module]) -> None:
    for clone in clones:
        if (family := layer_family(clone)) and _suits(clone):
            with suppress(_CannotFuse):
                vars(clone)["forward"] = {"llama": _LlamaLayer, "t5": _T5Layer}[family](clone)


def _suits(layer: nn.Module) -> bool:
    """Fusing skips the hooks of the layer's modules, and PEFT's modules may get theirs later."""
    inner = [*layer.modules()][1:]
    return (
        len({weight.dtype for weight in layer.parameters()}) == 1
        and all(type(module).__module__.startswith(("torch.", "transformers.")) for module in inner)
        and not compat.hooks(inner)
    )


class FusedLayer(ABC):
    """The `forward` of a clone's layer, whose projections are packed. Other passes take the stock one.

    Its first step runs both, and the stock one takes over if they differ. Within a step, states have the
    dtype of the packed weights.
    """

    def __init__(self, layer: Any, attention: Any) -> None:
        self._stock, self._index = copy.copy(layer).forward, attention.layer_idx
        self._is_right: bool | None = None
        self._options = {"scaling": attention.scaling}
        self._dtype = arithmetic(next(layer.parameters()).dtype)

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
        layer = layers[self._index] if self._index < len(layers) else None
        if self._is_right is False or not isinstance(layer, PoolLayer):
            return self._stock(hidden_states, *args, **kwargs)
        states, *others = self._step(hidden_states.to(self._dtype), layer, cache, args, kwargs)
        states = states.to(hidden_states.dtype)
        if self._is_right:
            return (states, *others) if others else states
        output = self._stock(hidden_states, *args, **kwargs)
        stock, *more = output if isinstance(output, tuple) else [output]
        tolerance = max(4 * torch.finfo(stock.dtype).eps, 1e-4)
        self._is_right = len(more) == len(others) and bool(agrees(states, stock, tolerance))
        return output

    @abstractmethod
    def _step(self, states: Tensor, layer: PoolLayer, cache: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """What the stock layer returns."""


class _LlamaLayer(FusedLayer):
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        super().__init__(layer, attention)
        self._depth = attention.head_dim
        self._norms = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = [
            _norm(getattr(attention, name)) for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ]
        self._qkv = _product(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up, self._activation = _product(mlp.gate_proj, mlp.up_proj), _function(mlp.act_fn)
        self._out, self._down = _product(attention.o_proj), _product(mlp.down_proj)

    def _step(self, states: Tensor, layer: PoolLayer, cache: Any, args: Any, kwargs: Any) -> tuple[Tensor]:
        sizes = [layer.query_heads, layer.key_heads]
        heads = self._qkv(self._norms[0](states)).view(states.shape[0], -1, 1, self._depth)
        rotating, values = heads.split_with_sizes([sum(sizes), layer.key_heads], 1)
        if self._head_norms:
            parts = zip(self._head_norms, rotating.split_with_sizes(sizes, 1), strict=True)
            rotating = torch.cat([norm(part) for norm, part in parts], 1)
        cos, sin = _rotation(layer, *kwargs["position_embeddings"])
        rotating = rotating.float()
        rotated = (rotating * cos).addcmul_(rotating.roll(self._depth // 2, -1), sin)
        queries, keys = rotated.split_with_sizes(sizes, 1)
        layer.store(keys, values)
        states = self._out(layer.attend(queries, self._options).flatten(2).to(self._dtype)).add_(states)
        return (self._down(_gated(self._activation, self._gate_up(self._norms[1](states)))).add_(states),)


def _rotation(layer: PoolLayer, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Once for each pass: the sines get the sign that swapping a head's halves needs."""
    prepared = layer.queries.prepared
    if "rotation" not in prepared or prepared["rotation"][0] is not sin:
        first, second = sin.float().chunk(2, -1)
        prepared["rotation"] = sin, (cos[:, None].float(), torch.cat([-first, second], -1)[:, None])
    return prepared["rotation"][1]


class _T5Layer(FusedLayer):
    def __init__(self, layer: Any) -> None:
        own, cross = layer.layer[0].SelfAttention, layer.layer[1].EncDecAttention
        super().__init__(layer, own)
        if next(layer.parameters()).dtype == torch.float16:  # the stock layer clamps what overflows
            raise _CannotFuse
        self._attention, self._biases = own, torch.empty(0, device="cpu")
        self._norms, dense = [_norm(each.layer_norm) for each in layer.layer], layer.layer[2].DenseReluDense
        self._qkv, self._out = _product(own.q, own.k, own.v), _product(own.o)
        self._cross_query, self._cross_out = _product(cross.q), _product(cross.o)
        self._is_gated, self._activation = hasattr(dense, "wi_0"), _function(dense.act)
        self._up = _product(dense.wi_0, dense.wi_1) if self._is_gated else _product(dense.wi)
        self._down = _product(dense.wo)

    def _step(self, states: Tensor, layer: PoolLayer, cache: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
        rows, heads = states.shape[0], layer.query_heads
        bias = self._bias(layer.get_seq_length() + 1) if args[1] is None else args[1]
        queries, keys, values = self._qkv(self._norms[0](states)).view(rows, 3, heads, 1, -1).unbind(1)
        layer.store(keys, values)
        attended = layer.attend(queries, self._options | {"position_bias": bias})
        states = self._out(attended.flatten(2)).add_(states)

        source = cache.cross_attention_cache.layers[self._index]
        queries = self._cross_query(self._norms[1](states)).view(rows, heads, 1, -1)
        attended = source.attend(queries.to(source.values.dtype), self._options)
        states = self._cross_out(attended.flatten(2).to(self._dtype)).add_(states)

        inner = self._up(self._norms[2](states))
        inner = _gated(self._activation, inner) if self._is_gated else self._activation(inner)
        return self._down(inner).add_(states), bias, None

    def _bias(self, length: int) -> Tensor:
        """It depends only on distances, so that of a shorter path is the end of a longer one's."""
        if length > self._biases.shape[-1]:
            self._biases = self._attention.compute_bias(1, 4 * length, past_seen_tokens=4 * length - 1)
        return self._biases[..., -length:]


class _CannotFuse(Exception):
    """A module of the layer is not what its step needs."""


def _product(*layers: Any) -> Any:
    """It gives the outputs of these layers side by side."""
    product = getattr(layers[0].forward, "product", None)
    if not product or [each.forward for each in layers] != [
        Part(product, at) for at in range(len(product.layers))
    ]:
        raise _CannotFuse
    return product.multiply


def _norm(module: Any) -> Any:
    if not isinstance(norm := getattr(module.forward, "__self__", None), RmsNorm):
        raise _CannotFuse
    return norm.normalize


def _gated(activation: Any, joined: Tensor) -> Tensor:
    gate, up = joined.chunk(2, -1)
    return activation(gate).mul_(up)


def _function(module: Any) -> Any:
    return getattr(module, "forward", module)
