"""Libraries that only an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from sbs_decode.errors import MissingExtraError

_EXTRAS = {
    "metrics": ("sacrebleu",),
    "experiments": ("accelerate", "datasets", "matplotlib", "pydantic", "yaml"),
    "grammars": ("jsonschema", "llguidance", "referencing"),
    "peft": ("peft",),
}


@contextmanager
def naming_extras() -> Iterator[None]:
    """Turn a failed import of an optional library into an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        for extra, libraries in _EXTRAS.items():
            if library in libraries:
                advice = (
                    f'add the extra with `pip install "sbs-decode[{extra}] @ git+REPOSITORY_URL"`, '
                    f'or with `pip install ".[{extra}]"` in a clone'
                )
                raise MissingExtraError(f"{library} is not installed: {advice}", name=library) from error
        raise


def import_extra(name: str) -> ModuleType:
    with naming_extras():
        return import_module(name)
