"""An accelerator that computes on the CPU, for finding device faults and counting work without a GPU.

Its tensors live on "acc:0" or "acc:1", and mix with others only as CUDA's do. It says nothing about the
speed or the rounding of real kernels. Importing it registers a torch backend for the rest of the process.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
import torchgen
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

TYPE = "acc"
CPU = torch.device("cpu")
FREE_BYTES = 2**26

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_ALLOCATING = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh", "detach_")
_READING = ("equal", "masked_scatter", "masked_scatter_", "bincount")


class _Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def mem_get_info(self, device):
        return FREE_BYTES, FREE_BYTES

    def set_device(self, device):
        pass


backend_registration._setup_privateuseone_for_python_backend(TYPE, _Backend())
torch.__future__.set_overwrite_module_params_on_conversion(True)
torch.accelerator.empty_cache = lambda: None  # it has no allocator of its own


@dataclass
class Machine:
    """The limits in force, and what has run."""

    is_mps: bool = False
    """Whether float64, and every operation for which torch declares no MPS kernel, is refused."""
    is_in_model: bool = False
    kernels: list = field(default_factory=list)
    """Operations outside the model, other than views and allocations."""
    waits: list = field(default_factory=list)
    """Operations, in the model or not, that stop the host until the device has caught up."""
    attention_shapes: set = field(default_factory=set)


_machine = Machine()


@contextmanager
def running(is_mps=False):
    global _machine
    _machine = Machine(is_mps)
    # Autograd would give the device a thread of its own.
    with _FromPython(), _Kernels(), torch.autograd.set_multithreading_enabled(False):
        yield _machine


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data, device=None, requires_grad=None):
        if device is None:  # accelerate rebuilds a parameter from its class
            return torch.nn.Parameter(data, requires_grad)
        if _machine.is_mps and data.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset(), "dtype": data.dtype}
        with torch.inference_mode(data.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, data.shape, device=device, **layout)
        tensor.host = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _launch(op, args, kwargs or {})

    def __repr__(self):
        return f"{self.host} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **_):
        raise TypeError("a tensor must be copied to the CPU before numpy can read it")


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if is_composite and op.namespace == "aten":  # inference mode hands these over whole
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
        return _launch(op, args, kwargs or {})


class _FromPython(TorchFunctionMode):
    """Tensors that are made from Python values, such as a list of indices, never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        first = args[0] if args else None
        if function is F.scaled_dot_product_attention and isinstance(first, OnDevice):
            _machine.attention_shapes.add((first.shape, args[1].shape))
        if function is torch.Tensor.new_tensor and isinstance(first, OnDevice):
            function, args, kwargs = (
                torch.tensor,
                args[1:],
                {"dtype": first.dtype, "device": first.device} | kwargs,
            )
        if (
            function in (torch.tensor, torch.as_tensor)
            and kwargs.get("device") is not None
            and not torch.is_tensor(args[0])
        ):
            device = kwargs.pop("device")
            return function(*args, **kwargs).to(device)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(first, OnDevice):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor([*each]) if isinstance(each, list | range) else each for each in index)
            values = (
                each if torch.is_tensor(each) else torch.tensor(each, dtype=first.dtype) for each in args[2:]
            )
            return function(first, index, *values)
        return function(*args, **kwargs)


def _launch(op, args, kwargs):
    tensors = []

    def unwrap(tensor):
        tensors.append(tensor)
        return tensor.host if isinstance(tensor, OnDevice) else tensor

    host_args, host_kwargs = _map_tensors(unwrap, (args, kwargs))
    target = None if kwargs.get("device") is None else torch.device(kwargs["device"])
    if not any(isinstance(each, OnDevice) for each in tensors) and (target is None or target.type != TYPE):
        return op(*args, **kwargs)

    name = op.overloadpacket.__name__
    device = _check_devices(name, args, tensors)
    if target is not None:
        device = torch.device(TYPE, target.index or 0) if target.type == TYPE else target
    if _machine.is_mps and not _has_mps_kernel(op):
        raise NotImplementedError(f"{op} has no MPS kernel")
    if _waits(op, name, args, tensors, device):
        _machine.waits.append(name)
    elif not (_machine.is_in_model or op.is_view or name in _ALLOCATING):
        _machine.kernels.append(name)

    result = op(*host_args, **host_kwargs | ({} if target is None else {"device": CPU}))
    if device.type != TYPE:
        return result
    written = {
        id(each.host): each for each in tensors if isinstance(each, OnDevice) and op._schema.is_mutable
    }

    def wrap(data):
        same = written.get(id(data))
        return same if same is not None and same.shape == data.shape else OnDevice(data, device)

    return _map_tensors(wrap, result)


def _map_tensors(function, value):
    """As torch's `tree_map_only`, which would take most of these tests' time."""
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, each) for each in value])
    if isinstance(value, dict):
        return {name: _map_tensors(function, each) for name, each in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def _check_devices(name, args, tensors):
    """The device of the result. Only copies, indices and scalars may come from the CPU."""
    if name in ("copy_", "_to_copy", "_has_compatible_shallow_copy_type"):
        return args[0].device
    if name in _INDEXING:
        indices = [each for each in args[1] if each is not None and each.device == CPU]
        tensors = [args[0], *(each for each in tensors[1:] if not any(each is index for index in indices))]
    is_written = name.endswith("_") or name in _INDEXING
    devices = {
        each.device
        for i, each in enumerate(tensors)
        if each.ndim or each.device != CPU or (is_written and not i)
    }
    if len(devices) > 1:
        raise RuntimeError(f"{name} got tensors on different devices: {sorted(map(str, devices))}")
    return next(iter(devices), CPU)


def _waits(op, name, args, tensors, device):
    if name in ("copy_", "_to_copy"):  # from or to the host's own memory
        source = tensors[-1]
        return (source.device == CPU) != (device == CPU) and (source.ndim > 0 or name == "_to_copy")
    if name in _INDEXING:
        return any(each.dtype == torch.bool or each.device == CPU for each in args[1] if each is not None)
    return name in _READING or bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
    )


@cache
def _has_mps_kernel(op):
    declared = _declarations().get(op.name().removeprefix("aten::"), {})
    declared = (
        _declarations().get(declared.get("structured_delegate"), {})
        if "dispatch" not in declared or "structured_delegate" in declared
        else declared
    )
    return "dispatch" not in declared or any(
        word in " ".join(declared["dispatch"]).replace("SparseMPS", "") for word in ("MPS", "Composite")
    )


@cache
def _declarations():
    """torch's own table of operations, which says on which devices each has a kernel."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}
