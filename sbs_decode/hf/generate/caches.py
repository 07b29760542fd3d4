"""Recognise and copy the caches among a model's arguments."""

import copy
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import Cache

from sbs_decode.hf import compat


def is_cache(name: str, value: Any) -> bool:
    return value is not None and (name in compat.cache_names() or isinstance(value, Cache))


def copy_of(cache: Any) -> Any:
    """A deep copy, also of a cache that was filled with gradients on, which `deepcopy` alone refuses."""
    with _DetachedCopies():
        return copy.deepcopy(cache)


class _DetachedCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
