"""A decoding step of Llama's layer in half the operations, for a CPU and after `optimize`."""

import copy
from typing import Any

import torch
from torch import Tensor

from sbs_decode.hf import compat
from sbs_decode.hf.engine.linear import Part
from sbs_decode.hf.engine.pool_cache import PoolLayer
from sbs_decode.hf.foreign import agrees


class FusedLayer:
    """The `forward` of a clone's layer, whose projections are joined. Other passes take the stock one.

    Its first step runs both, and the stock one takes over if they differ.
    """

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._stock = copy.copy(layer).forward
        self._is_right: bool | None = None
        self._index, self._depth = attention.layer_idx, attention.head_dim
        self._options = {"scaling": attention.scaling}
        self._first_norm = layer.input_layernorm.forward
        self._second_norm = layer.post_attention_layernorm.forward
        self._head_norms = [
            getattr(attention, name).forward for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ]
        self._qkv, self._out = attention.q_proj.forward.product.forward, attention.o_proj.forward
        self._gate_up, self._activation, self._down = (
            mlp.gate_proj.forward.product.forward,
            getattr(mlp.act_fn, "forward", mlp.act_fn),
            mlp.down_proj.forward,
        )

    @staticmethod
    def suits(layer: Any) -> bool:
        """It skips the hooks of the layer's modules, and PEFT's modules may get theirs later."""
        inner = [*layer.modules()][1:]
        return (
            isinstance(layer.self_attn.q_proj.forward, Part)
            and isinstance(layer.mlp.gate_proj.forward, Part)
            and all(type(module).__module__.startswith(("torch.", "transformers.")) for module in inner)
            and not compat.hooks(inner)
        )

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layers = getattr(kwargs.get("cache", kwargs.get("past_key_values")), "layers", ())
        layer = layers[self._index] if self._index < len(layers) else None
        if self._is_right is False or not isinstance(layer, PoolLayer):
            return self._stock(hidden_states, *args, **kwargs)
        output = self._step(hidden_states, layer, kwargs["position_embeddings"])
        if self._is_right is None:
            fused, output = output, self._stock(hidden_states, *args, **kwargs)
            self._is_right = bool(agrees(fused, output, max(4 * torch.finfo(output.dtype).eps, 1e-4)))
        return output

    def _step(self, hidden_states: Tensor, layer: PoolLayer, rotation: tuple[Tensor, Tensor]) -> Tensor:
        rows, sizes = len(hidden_states), [layer.query_heads, layer.key_heads]
        heads = self._qkv(self._first_norm(hidden_states)).view(rows, -1, 1, self._depth)
        rotating, values = heads.split_with_sizes([sum(sizes), layer.key_heads], 1)
        if self._head_norms:
            parts = zip(self._head_norms, rotating.split_with_sizes(sizes, 1), strict=True)
            rotating = torch.cat([norm(part) for norm, part in parts], 1)
        cos, sin = _rotation(layer, *rotation)
        rotated = (rotating * cos).addcmul_(rotating.roll(self._depth // 2, -1), sin)
        queries, keys = rotated.split_with_sizes(sizes, 1)
        layer.store(keys, values)
        hidden_states = self._out(layer.attend(queries, self._options).flatten(2)).add_(hidden_states)

        gate, up = self._gate_up(self._second_norm(hidden_states)).chunk(2, -1)
        return self._down(self._activation(gate).mul_(up)).add_(hidden_states)


def _rotation(layer: PoolLayer, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Once for each pass: the sines get the sign that swapping a head's halves needs."""
    prepared = layer.queries.prepared
    if "rotation" not in prepared or prepared["rotation"][0] is not sin:
        first, second = sin.chunk(2, -1)
        prepared["rotation"] = sin, (cos[:, None], torch.cat([-first, second], -1)[:, None])
    return prepared["rotation"][1]
