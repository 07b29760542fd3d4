"""Whether a model runs code that the fast paths know nothing of.

They clone modules, skip functions, ignore masks and run positions out of order, which is right only for the
libraries' own code. So the rule lists no ways to change a model: any other code that a pass can reach counts.
What it cannot see, such as an edited copy of transformers, the fast paths find by checking themselves.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from sbs_decode.hf import compat

_LIBRARIES = {"accelerate", "kernels", "numpy", "peft", "sbs_decode", "torch", "transformers"}
# The code of layers. What other library functions call in turn is plumbing.
_FOLLOWED = (
    "torch.nn.modules.",
    "transformers.integrations.sdpa",
    "transformers.masking_utils",
    "transformers.models.",
)


def foreign_code(model: nn.Module) -> str | None:
    """The name of a hook, patch or subclass that a forward pass can reach, if there is any."""
    modules = list(model.modules())
    attached = [each for module in modules for each in _attached(module)]
    kinds = {type(module) for module in modules if _is_checked(module)}
    methods = [(kind, [kind.__call__, kind.forward]) for kind in kinds]
    for kind, roots in [
        (None, [*compat.hooks(modules), *attached, *compat.replaceable_functions()]),
        *methods,
    ]:
        for function in _reached(roots, kind):
            package = _module_name(function).partition(".")[0]
            if package not in _LIBRARIES and package not in sys.stdlib_module_names:
                return function.__code__.co_qualname
    return None


def agrees(ours: Tensor, stock: Tensor, tolerance: float) -> Tensor:
    """Whether a fast path's output is the stock one, to within this share of its norm."""
    return ~((ours.float() - stock.float()).norm() > tolerance * stock.float().norm())


def _attached(module: nn.Module) -> list[Any]:
    """The functions that stand in for a module's methods, and accelerate's hooks around them."""
    methods = [each for name, each in vars(module).items() if callable(each) and hasattr(type(module), name)]
    return [*methods, *compat.accelerate_hooks(module)]


def _is_checked(module: nn.Module) -> bool:
    """Another kind of linear layer, such as a quantised one, sees only rows and is never replaced."""
    return type(module) is nn.Linear or "in_features" not in vars(module) or bool(compat.children(module))


def _reached(roots: Iterable[Any], kind: type | None) -> Iterator[FunctionType]:
    """The functions behind the callables `roots`, and those that they wrap or name in turn."""
    waiting, seen = list(roots), set()
    while waiting:
        value = waiting.pop()
        if not callable(value) or isinstance(value, type) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            yield value
            waiting += _enclosed(value)
            if _module_name(value).startswith(_FOLLOWED):
                waiting += _named_by(value, kind)
        elif isinstance(value, MethodType):
            waiting.append(value.__func__)
        elif isinstance(value, functools.partial):
            waiting.append(value.func)
        elif not inspect.isbuiltin(value):
            waiting.append(type(value).forward if isinstance(value, nn.Module) else type(value).__call__)
        waiting.append(getattr(value, "__wrapped__", None))


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value
            yield cell.cell_contents


def _named_by(function: FunctionType, kind: type | None) -> list[Any]:
    """Its names as globals, as attributes of the modules among those, and as methods of `kind`."""
    names, scopes = function.__code__.co_names, [function.__globals__]
    found = [getattr(kind, name, None) for name in names]
    for scope in scopes:
        for value in map(scope.get, names):
            if isinstance(value, ModuleType) and not any(vars(value) is each for each in scopes):
                scopes.append(vars(value))
            found.append(value)
    return found


def _module_name(function: FunctionType) -> str:
    """Where its code was written. `functools.wraps` copies `__module__`, but not this."""
    return function.__globals__.get("__name__", "")
