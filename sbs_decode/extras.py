"""Libraries that only the `metrics` extra installs."""

from importlib import import_module
from types import ModuleType


def import_extra(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        advice = 'run `pip install ".[metrics]"` in the sbs-decode source folder'
        raise ModuleNotFoundError(f"{name} is not installed: {advice}", name=name) from error
