"""Libraries that only the `metrics` extra installs."""

from importlib import import_module
from types import ModuleType


def import_extra(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f'this needs {name}: pip install "sbs-decode[metrics]"') from error
