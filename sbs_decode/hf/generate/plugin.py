"""`install`: teach every model's `generate` the `strategy` argument."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin

from sbs_decode.hf import compat
from sbs_decode.hf.generate.request import DecodingLoop
from sbs_decode.hf.generate.settings import NEVER_DEFAULTED, passed, passed_or_shipped
from sbs_decode.hf.sampling import sample

_MARK = "_takes_strategy"


def install() -> None:
    """Make `model.generate(..., strategy="stochastic_beam")` work. Calling it again does nothing.

    Without `strategy`, `generate` behaves exactly as before.
    """
    if hasattr(GenerationMixin.generate, _MARK):
        return
    _teach_family(GenerationMixin)

    # Model classes load lazily, and many override `generate` in ways that would misread k.
    def teach_new_subclass(cls: Any, **kwargs: Any) -> None:
        super(GenerationMixin, cls).__init_subclass__(**kwargs)
        _teach_family(cls)

    GenerationMixin.__init_subclass__ = classmethod(teach_new_subclass)  # type: ignore[assignment]


def _teach_family(cls: Any) -> None:
    generate = vars(cls).get("generate")
    if inspect.isfunction(generate) and not vars(generate).get(_MARK):
        cls.generate = _with_strategy(generate, is_override=cls is not GenerationMixin)
    for subclass in cls.__subclasses__():
        _teach_family(subclass)


def _with_strategy(stock_generate: Callable[..., Any], is_override: bool) -> Callable[..., Any]:
    @functools.wraps(stock_generate)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        positional = _name_positional(stock_generate, args) if len(args) > 1 else {}
        arguments = positional | kwargs
        strategy = passed_or_shipped("strategy", model, arguments)
        if strategy is None or isinstance(kwargs.get("custom_generate"), DecodingLoop):
            if not is_override:  # `strategy=None` must reach every `generate` on the way down
                kwargs.pop("strategy", None)
            return stock_generate(model, *args, **kwargs)

        # Pipelines pass defaults, such as a temperature of 0.7, as if the user had.
        if (given := compat.running_pipeline_settings()) is not None:
            arguments |= {name: passed(name, given) for name in NEVER_DEFAULTED}
        wants_samples = passed_or_shipped("return_dict_in_generate", model, arguments)
        samples = sample(model, *args[:1], **arguments | {"strategy": strategy})
        if wants_samples:
            return samples
        if not samples.valid.all():
            warnings.warn(
                "some inputs have fewer sequences than were asked for, so filler rows with no generated "
                "token follow theirs: pass `return_dict_in_generate=True` and read `valid`",
                stacklevel=2,
            )
        return samples.sequences

    setattr(generate, _MARK, True)
    return generate


def _name_positional(generate: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    """The positional arguments after the first, by name."""
    names = [*inspect.signature(generate).parameters]
    if "args" in names:
        names = [*inspect.signature(GenerationMixin.generate).parameters]
    return dict(zip(names[2:], args[1:], strict=False))
