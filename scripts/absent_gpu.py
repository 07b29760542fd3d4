"""An H100 as inductor and Triton see it, on a machine that has none.

`install` patches torch for the rest of the process. It needs a C++ compiler and the Triton that torch pins.
"""

import ctypes
import math
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _triton

DEVICE = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)
_OPTIONS = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    # These three would run something on the device.
    "joint_graph_constant_folding": False,
    "shape_padding": False,
    "use_static_cuda_launcher": False,
}
# Even a tensor without data switches to its device when it is indexed.
_IDLE_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
using namespace c10;
static impl::DeviceGuardImplRegistrar idle(kCUDA, new impl::NoOpDeviceGuardImpl<kCUDA>());
"""


class Build(NamedTuple):
    source: str
    """The module that inductor wrote. Each of its kernels has been compiled."""
    recordings: list[dict]
    """What inductor would say of each CUDA graph into which it cuts the module."""
    call: Any
    """It takes tensors on the CPU, and works only under Triton's interpreter."""


def build(graph, inputs, on_host, options):
    """Compile Dynamo's graph of CPU tensors as if all but the inputs number `on_host` were on the device."""
    moved = torch.fx.GraphModule(graph, torch.fx.Graph.__deepcopy__(graph.graph))
    for node in moved.graph.nodes:
        node.meta.pop("example_value", None)
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda each: DEVICE if isinstance(each, torch.device) else each
        )
    for old, new in zip(graph.graph.nodes, moved.graph.nodes, strict=True):
        if old.op == "placeholder":
            new._dynamo_source = old._dynamo_source
    # Without these, inductor would not know which inputs are static.
    moved._param_name_to_source = graph._param_name_to_source
    moved.meta["dynamo_compile_id"] = graph.meta["dynamo_compile_id"]
    moved.recompile()
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()) as mode:
        fakes = [
            each.new_empty_strided(each.shape, each.stride(), device="cpu" if index in on_host else DEVICE)
            for index, each in enumerate(inputs)
        ]
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        mock.patch.object(compile_fx, "cudagraphify", side_effect=lambda call, *_, **__: call) as record,
        mock.patch.object(GraphLowering, "save_output_code") as save,
    ):
        call = compile_fx.compile_fx(moved, fakes, config_patches=options | _OPTIONS)
    return Build(save.call_args.args[0], [each.kwargs for each in record.call_args_list], call)


def install(load_kernel=None):
    """Kernels are compiled for sm_90 in their first configuration, or else handed to `load_kernel`."""

    def load(_, name, source, **__):
        kernel = getattr(PyCodeCache.load(source), name)
        return load_kernel(kernel) if load_kernel else kernel._precompile_config(kernel.configs[0])

    _register_idle_guard()
    AsyncCompile.triton = load
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = staticmethod(lambda *_: H100)
        owner.get_device_capability = staticmethod(lambda *_: (H100.major, H100.minor))
        owner.is_bf16_supported = staticmethod(lambda *_, **__: True)
        owner.current_device = staticmethod(lambda: 0)
    _triton.has_triton = scheduler.has_triton = lambda: True
    _triton.triton_hash_with_backend = lambda: H100.name
    fake_tensor.FakeTensorMode.may_turn_const = lambda *_: False
    torch._C._ensureCUDADeviceGuardSet = fake_tensor.init_gpu_context = _nothing
    triton_helpers.set_driver_to_gpu = joint_graph.lazy_init = _nothing

    # What the generated module calls as it runs.
    torch.cuda.set_device = torch._C._cuda_getCurrentRawStream = _nothing
    torch.cuda._DeviceGuard = nullcontext
    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda = guards._empty_strided_cpu
    torch.library.impl("aten::_scaled_dot_product_efficient_attention", "cpu")(_efficient_attention)


def _nothing(*_, **__):
    pass


def _register_idle_guard():
    home = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "guard.so")
        command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", "-xc++", "-", "-o", library]
        subprocess.run([*command, f"-L{home}/lib", "-lc10"], input=_IDLE_GUARD, text=True, check=True)
        ctypes.CDLL(library)


def _efficient_attention(query, keys, values, bias, needs_totals, dropout=0.0, is_causal=False, scale=None):
    """With the demands and the layout of the CUDA kernel, as torch's `kernel_forward.h` has them."""
    for each in filter(torch.is_tensor, (query, keys, values, bias)):
        steps = [stride for stride, size in zip(each.stride(), each.shape[:3], strict=False) if size > 1]
        assert each.stride(3) == 1
        assert not any(step * each.itemsize % 16 for step in (*steps, each.storage_offset()))
        assert each.dtype == query.dtype
    scores = query.float() @ keys.float().mT * (scale or query.shape[-1] ** -0.5)
    if bias is not None:
        assert bias.shape == scores.shape
        scores += bias
    log_totals = scores.logsumexp(-1).nan_to_num(neginf=0.0)
    output = (scores - log_totals[..., None]).exp() @ values.float()
    log_totals = torch.nn.functional.pad(log_totals, (0, -query.shape[2] % 32), value=math.inf)
    output = output.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    unused = torch.zeros((), dtype=torch.long)
    return output, log_totals if needs_totals else log_totals.new_empty(*query.shape[:2], 0), unused, unused
