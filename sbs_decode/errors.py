"""The errors that a user can cause. Any other exception is a fault of the program or of a library."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self


class SbsDecodeError(Exception):
    """The base of every error that a user can cause. Its message names the cause, and is fit to show."""


class InputError(SbsDecodeError, ValueError):
    """An argument, setting or file holds a value that cannot be used."""


class InputTypeError(SbsDecodeError, TypeError):
    """An argument is of the wrong kind."""


class UnsupportedSettingError(InputError):
    """A generation setting, processor or criterion has no meaning for a sample without replacement."""


class PositionLimitError(InputError):
    """A sequence is longer than the model has positions for."""


class GrammarError(InputError):
    """A schema, pattern or grammar is faulty, or uses what cannot be enforced."""


class FailedInputError(InputError):
    """One input of a batch cannot be sampled. `input_index` says which.

    A conditional search goes on with the other inputs, and fills in the three attributes below.
    """

    failures: Mapping[int, str] = MappingProxyType({})
    """The `detail` of each input that failed."""
    finished: Sequence[int] = ()
    """The places in the batch of the others."""
    samples: Any = None
    """Their `Samples`, or None."""

    def __init__(self, input_index: int, detail: str) -> None:
        super().__init__(input_index, detail)
        self.input_index = input_index
        self.detail = detail
        """The message without its subject, for callers that have another name for the input."""

    def __str__(self) -> str:
        return f"input {self.input_index} {self.detail}"


class UndefinedDistributionError(FailedInputError):
    """There is nothing to draw: every token or output is ruled out, or the logits hold NaN or +inf."""

    @classmethod
    def after(cls, input_index: int, tokens: Sequence[int], is_masked: bool) -> Self:
        return cls(
            input_index,
            f"has no next-token distribution at step {len(tokens)}, after tokens {list(tokens[-8:])}: "
            + ("every token is masked" if is_masked else "the logits hold NaN or +inf"),
        )


class SearchBudgetError(FailedInputError):
    """A conditional search has expanded as many prefixes as it may."""


class ChangedModelError(InputError):
    """`extend` was given other weights, inputs or settings than the sample was drawn with."""

    def __str__(self) -> str:
        return (
            "this sample cannot be extended, because the search no longer finds its rows and probabilities: "
            "the model, inputs or settings differ from those it was drawn with"
        )


class UnsupportedError(SbsDecodeError, NotImplementedError):
    """A model or a design cannot do what was asked."""


class IncompatibleVersionError(UnsupportedError):
    """The installed transformers or torch lacks something needed. The message names the tested versions."""


class MissingExtraError(SbsDecodeError, ModuleNotFoundError):
    """An optional dependency is not installed."""


class EngineError(SbsDecodeError, RuntimeError):
    """An engine such as a vLLM server cannot be reached, or answers with an error."""


class UnfinishedError(EngineError):
    """An engine failed in the middle of a batch. Nothing that it had drawn is lost."""

    def __init__(self, cause: str, finished: list[int], samples: Any, resume: Callable[[], Any]) -> None:
        super().__init__(cause)
        self.finished = finished
        """The places in the batch of the inputs that are done. Short outputs tend to finish first."""
        self.samples = samples
        """Their `Samples`, or None."""
        self.resume = resume
        """Call it to go on where each input stopped. It returns the `Samples` of the whole batch."""

    def __reduce__(self) -> tuple[Any, ...]:
        return EngineError, self.args  # the searches stay in their own process
