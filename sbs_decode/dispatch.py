"""`sample` and `extend` for a transformers model or a vLLM engine."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from sbs_decode.hf import extending, sampling
from sbs_decode.samples import Samples
from sbs_decode.vllm import sampling as vllm_sampling
from sbs_decode.vllm.engine import VLLM

P = ParamSpec("P")


def _by_first_argument(
    for_model: Callable[Concatenate[Any, P], Samples], for_engine: Callable[..., Samples]
) -> Callable[Concatenate[Any, P], Samples]:
    """A function with the signature of the first, and the docstrings of both."""

    @wraps(for_model, assigned=("__name__", "__qualname__"))
    def dispatch(model: Any, *args: P.args, **kwargs: P.kwargs) -> Samples:
        return (for_engine if isinstance(model, VLLM) else for_model)(model, *args, **kwargs)

    dispatch.__doc__ = f"{for_model.__doc__}\n    {for_engine.__doc__}"
    return dispatch


sample = _by_first_argument(sampling.sample, vllm_sampling.sample)
extend = _by_first_argument(extending.extend, vllm_sampling.extend)
