"""`optimize`: spend time and memory once, so that later searches are faster."""

from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn
from transformers import GenerationMixin

from sbs_decode.hf.engine.buffers import ReusedBuffers
from sbs_decode.hf.engine.linear import drop_packed_weights, pack_weights

Module = TypeVar("Module", bound=nn.Module)

_graph_buffers: WeakKeyDictionary[nn.Module, ReusedBuffers] = WeakKeyDictionary()


def optimize(model: Module, enabled: bool = True) -> Module:
    """Make searches on this model faster, and return it unchanged: it can be trained, saved and moved.

    On an x86 CPU, this keeps a second copy of the linear weights, laid out for decoding. Each search
    checks the copies against the weights and renews those that differ. On CUDA, a step of the search is
    compiled and replayed as a CUDA graph, once for each batch size, k and range of lengths. The cache of the
    largest search stays allocated. `enabled=False` frees that cache or the copies, and undoes the call.
    """
    (pack_weights if enabled else drop_packed_weights)(model)
    for module in model.modules():
        if not enabled:
            _graph_buffers.pop(module, None)
        elif isinstance(module, GenerationMixin):
            _graph_buffers.setdefault(module, ReusedBuffers())
    return model


def pass_on_graph_buffers(clones: dict[nn.Module, nn.Module]) -> None:
    for module, clone in clones.items():
        if module in _graph_buffers:
            vars(clone)["graph_buffers"] = _graph_buffers[module]


def graph_buffers(clone: Any) -> ReusedBuffers | None:
    """The buffers of an optimised model's compiled step. A model that runs in place has none."""
    return vars(clone).get("graph_buffers")
