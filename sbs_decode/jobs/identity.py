"""What decides a run's results, so that only the same run adds to them."""

import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from sbs_decode import __version__


def digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:length]


def differences(
    first: Mapping[str, Any], second: Mapping[str, Any], wording: str = "{} was {!r} and is now {!r}"
) -> str:
    """Each key with two different values, in words. It is empty if there is none."""
    changed = [key for key in {**first, **second} if first.get(key) != second.get(key)]
    return "; ".join(wording.format(key, first.get(key), second.get(key)) for key in changed)


def versions(*libraries: str) -> dict[str, str]:
    """Ours comes from the source, since a checkout runs without being installed."""
    return {"sbs-decode": __version__} | {name: version(name) for name in libraries}
