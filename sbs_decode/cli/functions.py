"""A user's own metric, named as `module:function`."""

import inspect
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from traceback import extract_tb
from typing import Any

from sbs_decode.errors import InputError
from sbs_decode.jobs.identity import digest
from sbs_decode.jobs.spool import Spool
from sbs_decode.search.checks import as_python

Triple = tuple[str, Any, Any]
"""An output, its reference or references, and its source."""


class Function:
    """It is asked about each distinct triple once. Only a name on the command line may reach this class."""

    def __init__(self, name: str) -> None:
        self.name, self._known = name, Spool()
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # as `python -m` does
        with self._running("cannot be loaded"):
            self._function = resolve_name(name)
        if not callable(self._function):
            raise InputError(f"the metric {name} is no function")
        file = getattr(sys.modules[name.partition(":")[0]], "__file__", None)
        self.signature = f"code:{digest(file and Path(file).read_bytes().hex())}"
        match bounds := as_python(getattr(self._function, "bounds", None)):
            case None:
                self.bounds = None
            case [int() | float() as low, int() | float() as high] if low < high:
                self.bounds = (low, high)
            case _:
                raise InputError(f"the bounds of the metric {name} must be (lowest, highest), got {bounds!r}")

    def __call__(self, triples: Sequence[Triple], place: str) -> list[float]:
        """`place` says where the triples are from."""
        keys = [digest(triple, 32) for triple in triples]
        scores = {key: self._known.get(key) for key in keys}
        if new := {key: triple for key, triple in zip(keys, triples, strict=True) if scores[key] is None}:
            for key, score in zip(new, self._score([*new.values()], place), strict=True):
                self._known[key] = scores[key] = score
        return [scores[key] for key in keys]

    def _score(self, triples: list[Triple], place: str) -> list[float]:
        with self._running(f"failed on {place}"):
            result = self._function(*map(list, zip(*triples, strict=True)))
            scores = as_python([*result] if isinstance(result, Iterator) else result)
        problem = f"the metric {self.name} must return one finite number for each output, and on {place}"
        if inspect.iscoroutine(result):
            result.close()  # or Python would warn of it later
        if not isinstance(scores, list | tuple) or len(scores) != len(triples):
            found = f"{len(scores)} values" if isinstance(scores, list | tuple) else f"{scores!r:.60}"
            raise InputError(f"{problem} it returned {found} for {len(triples)} outputs")
        scores, (low, high) = [*map(as_python, scores)], self.bounds or (-math.inf, math.inf)
        for (text, *_), score in zip(triples, scores, strict=True):
            if not (isinstance(score, int | float) and math.isfinite(score) and low <= score <= high):
                within = f", with bounds of {self.bounds}" if self.bounds else ""
                raise InputError(f"{problem} it returned {score!r:.60} for {text!r:.60}{within}")
        return scores

    @contextmanager
    def _running(self, failure: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # what it prints must not get among the records
                yield
        except (Exception, SystemExit) as error:
            frame = extract_tb(error.__traceback__)[-1]
            is_ours = frame.filename.startswith("<") or Path(frame.filename).stem in ("pkgutil", "functions")
            where = "" if is_ours else f" ({frame.filename}, line {frame.lineno})"
            raise InputError(
                f"the metric {self.name} {failure}: {type(error).__name__}: {error}{where}"
            ) from error
