"""Run inductor's kernels on the CPU, with Triton's interpreter. TRITON_INTERPRET must be 1."""

from types import SimpleNamespace

import numpy as np
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter

# The interpreter lacks CUDA's mathematical library, so numpy stands in for it.
_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "isinf", "isnan")


def _on_tensors(function):
    def call(tensor, *arguments):
        data = function(tensor.handle.data, *map(int, arguments))
        dtype = tl.int1 if data.dtype == bool else tensor.dtype
        kind = tl.block_type(dtype, [*data.shape]) if tensor.type.is_block() else dtype
        return tl.tensor(interpreter.TensorHandle(data, dtype), kind)

    return call


_LIBRARY = SimpleNamespace(
    **{name: _on_tensors(getattr(np, name)) for name in _FUNCTIONS},
    rsqrt=_on_tensors(lambda x: 1 / np.sqrt(x)),
    erf=lambda tensor: tl.math.erf(tensor),
)


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6 takes an array of one element for a number, which numpy 2.4 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def interpreted(kernel):
    """One of inductor's kernels, whose `run` then takes tensors on the CPU."""
    kernel.fn.fn.__globals__["libdevice"] = triton_helpers.libdevice = _LIBRARY
    # The interpreter would take these reductions one element at a time.
    triton_helpers.max2, triton_helpers.min2, triton_helpers.any = map(_on_tensors, (np.max, np.min, np.any))
    interpreter._patch_lang_tensor = _patch_tensor
    np.seterr(all="ignore")  # a kernel also computes the lanes that it masks
    return kernel
