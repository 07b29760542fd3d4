"""Two ways into `generate`: `install`, which adds `strategy` to it, and the `custom_generate` folder."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin

from sbs_decode.errors import UnsupportedError
from sbs_decode.hf import compat
from sbs_decode.hf.generate.arguments import sample_size
from sbs_decode.hf.generate.request import DecodingLoop
from sbs_decode.hf.generate.settings import NEVER_DEFAULTED, passed, passed_or_default
from sbs_decode.hf.quirks import quirks
from sbs_decode.hf.sampling import sample

_MARK = "_takes_strategy"
# transformers finds the folder with these arguments, and then passes them on.
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")


def install() -> None:
    """Make `model.generate(..., strategy="stochastic_beam")` work. Calling it again does nothing.

    With a `strategy`, every model's `generate` also takes `seed` and the other arguments of `sample`. Without
    one, it behaves exactly as before.
    """
    if hasattr(GenerationMixin.generate, _MARK):
        return
    _patch_subclasses(GenerationMixin)

    # Model classes load lazily, and many override `generate` in ways that would misread k.
    def patch_new_subclass(cls: Any, **kwargs: Any) -> None:
        super(GenerationMixin, cls).__init_subclass__(**kwargs)
        _patch_subclasses(cls)

    GenerationMixin.__init_subclass__ = classmethod(patch_new_subclass)  # type: ignore[assignment]


def custom_generate(*args: Any, model: Any, **kwargs: Any) -> Any:
    """What `custom_generate/generate.py` runs. Copies of that file on the Hub import it by this path."""
    # A model that was loaded with the folder beside its weights has this function as its `generate`.
    is_off = "strategy" in kwargs and kwargs["strategy"] is None
    if is_off or isinstance(kwargs.get("custom_generate"), DecodingLoop):
        kwargs.pop("strategy", None)
        return type(model).generate(model, *args, **kwargs)
    if quirks(model).loops_over_audio(model) and "generate" not in vars(model):
        raise UnsupportedError(
            f"{type(model).__name__}.generate takes only one sequence from `custom_generate`: "
            "call `sbs_decode.sample`, or pass `strategy` after `install()`"
        )
    named = inspect.signature(GenerationMixin.generate).parameters  # they arrive as None when left out
    arguments = {
        name: value
        for name, value in (_name_positional(GenerationMixin.generate, args) | kwargs).items()
        if name not in _HUB_OPTIONS and not (name in named and value is None)
    }
    strategy = passed_or_default("strategy", model, arguments) or "stochastic_beam"
    return _generate(model, args[:1], arguments | {"strategy": strategy})


def _patch_subclasses(cls: Any) -> None:
    generate = vars(cls).get("generate")
    if inspect.isfunction(generate) and not vars(generate).get(_MARK):
        cls.generate = _with_strategy(generate, is_override=cls is not GenerationMixin)
    for subclass in cls.__subclasses__():
        _patch_subclasses(subclass)


def _with_strategy(stock_generate: Callable[..., Any], is_override: bool) -> Callable[..., Any]:
    @functools.wraps(stock_generate)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        positional = _name_positional(stock_generate, args) if len(args) > 1 else {}
        arguments = positional | kwargs
        strategy = passed_or_default("strategy", model, arguments)
        if strategy is None or isinstance(kwargs.get("custom_generate"), DecodingLoop):
            if not is_override:  # `strategy=None` must reach every `generate` on the way down
                kwargs.pop("strategy", None)
            return stock_generate(model, *args, **kwargs)
        return _generate(model, args[:1], arguments | {"strategy": strategy})

    setattr(generate, _MARK, True)
    return generate


def _generate(model: Any, inputs: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
    """A sample, in the form that a caller of `generate` expects."""
    # Pipelines pass defaults, such as a temperature of 0.7, as if the user had.
    if (running := compat.running_pipeline()) is not None:
        pipeline, given = running
        rows = sample_size(arguments.get("k"), arguments) * (arguments.get("repeats") or 1)
        if rows != 1 and not compat.returns_several_outputs(pipeline):
            raise UnsupportedError(
                f"{type(pipeline).__name__} returns one output per input, and would lose the others of the "
                f"{rows} drawn: call `sbs_decode.sample` on the model, or pass `num_return_sequences=1`"
            )
        names = {*NEVER_DEFAULTED} - {"custom_generate"}  # the folder may be what brought the call here
        arguments = arguments | {name: passed(name, given) for name in names}
    wants_samples = passed_or_default("return_dict_in_generate", model, arguments)
    samples = sample(model, *inputs, **arguments)
    if wants_samples:
        return samples
    if not samples.valid.all():
        warnings.warn(
            "some inputs have fewer sequences than were asked for, so filler rows with no generated "
            "token follow theirs: pass `return_dict_in_generate=True` and read `valid`",
            stacklevel=3,
        )
    return samples.sequences


def _name_positional(generate: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    """The positional arguments after the first, by name."""
    names = [*inspect.signature(generate).parameters]
    if "args" in names:
        names = [*inspect.signature(GenerationMixin.generate).parameters]
    return dict(zip(names[2:], args[1:], strict=False))
