"""A run on disk: a record of how it was made, and its raw results as JSON Lines.

Within a format version fields may be added, and none is removed, renamed or given another meaning.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sbs_decode.errors import InputError
from sbs_decode.text.files import naming_file

FORMAT_VERSION = 1
DECODING_VERSION = 2
"""A run resumes under the rules that it began with. Version 1 reads special tokens in a sentence as such, and
takes the length limit from the source alone."""

Record = dict[str, Any]
"""How a run was made: its config, what identifies it, and the libraries that it ran on."""
Result = dict[str, Any]
"""One line of raw results, with an `id` that is unique in its run."""


class Store:
    """The files of one experiment in a folder, which the other experiment may share."""

    def __init__(self, folder: Path, experiment: str) -> None:
        self.folder = folder
        self.record_path = folder / f"{experiment}.run.json"
        self.results_path = folder / f"{experiment}.jsonl"
        self.lock_path = folder / f".{experiment}.lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when a run is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.lock_path).acquire(timeout=0)
        except Timeout:
            raise InputError(f"another run is writing to {self.results_path}") from None
        with lock:
            yield

    def record(self) -> Record:
        return _parse(self.record_path.read_bytes(), str(self.record_path), "identity")

    def results(self) -> Iterator[Result]:
        """The results so far. A last line that a kill cut short is none of them."""
        if not self.results_path.exists():
            return
        first_lines: dict[str, int] = {}
        with self.results_path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    origin = f"line {number} of {self.results_path}"
                    result = _parse(line, origin, "id")
                    if (first := first_lines.setdefault(result["id"], number)) != number:
                        raise InputError(f"{origin} repeats the result on line {first}: delete one of them")
                    yield result

    def decoding_version(self) -> int:
        return self.record().get("decoding_version", 1) if any(self.results()) else DECODING_VERSION

    def finished_ids(self, identity: dict[str, Any]) -> set[str]:
        """What an earlier start of this same run has done. Results of any other run are an error."""
        ids = {result["id"] for result in self.results()}
        if ids and (changes := list(_differences(self.record()["identity"], identity))):
            raise InputError(
                f"{self.folder} holds a different run ({'; '.join(changes)}): choose another `out`"
            )
        return ids

    def begin(self, record: Record, environment: dict[str, Any]) -> None:
        """Get ready to append, noting each different environment that adds to the results."""
        with self.results_path.open("a+b") as file:
            file.seek(0)
            intact = sum(len(line) for line in file if line.endswith(b"\n"))
            file.truncate(intact)
        environments = self.record()["environments"] if intact else []
        if environment not in environments:
            environments.append(environment)
        draft = self.record_path.with_suffix(".tmp")
        _write(draft, "w", [_dump(record | {"environments": environments}, indent=2)])
        draft.replace(self.record_path)

    def append(self, results: Iterable[Result]) -> None:
        _write(self.results_path, "a", (_dump(result, separators=(",", ":")) for result in results))


def _dump(fields: dict[str, Any], **layout: Any) -> str:
    return json.dumps({"format_version": FORMAT_VERSION} | fields, allow_nan=False, **layout) + "\n"


def _write(path: Path, mode: str, lines: Iterable[str]) -> None:
    with naming_file(path), path.open(mode, encoding="ascii", newline="") as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())


def _parse(text: bytes, origin: str, required: str) -> dict[str, Any]:
    damaged = InputError(f"{origin} is damaged, or was not written by sbs-decode")
    try:
        fields = json.loads(text)
        version = fields["format_version"]
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if version != FORMAT_VERSION:
        raise InputError(f"{origin} has format version {version}, and this release reads {FORMAT_VERSION}")
    if required not in fields:
        raise damaged
    return fields


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in old | new:
        if old.get(key) != new.get(key):
            yield f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
