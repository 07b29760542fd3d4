"""Files of JSON Lines that survive a kill or a full disk at any moment.

Within a format version fields may be added, and none is removed, renamed or given another meaning.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sbs_decode.errors import InputError
from sbs_decode.writing import naming_file, write

FORMAT_VERSION = 1

# How the records of the commands and of the experiments begin.
_STARTS = (
    b'{"format_version": 1, "line": ',
    b'{"format_version": 1, "kind": "mean"',
    b'{"format_version":1,"id":',
)


def dump(fields: dict[str, Any], **layout: Any) -> str:
    """Escaping all but ASCII keeps a record on one line for every reader, under every locale."""
    return json.dumps({"format_version": FORMAT_VERSION} | fields, allow_nan=False, **layout) + "\n"


def parse(text: bytes, origin: str, *required: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
        version = fields["format_version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _foreign(origin) from None
    if version != FORMAT_VERSION:
        raise InputError(f"{origin} has format version {version!r}, and this release reads {FORMAT_VERSION}")
    if not fields.keys() >= set(required):
        raise _foreign(origin)
    return fields


def read(path: Path, key: str, *required: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record with its offset in the file. A last line that was cut short is none of them.

    No two records may have the same value of `key`.
    """
    if not path.exists():
        return
    first_lines: dict[Any, int] = {}
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            origin = f"line {number} of {path}"
            if not _is_cut(line):
                record = parse(line, origin, *required)
                if (first := first_lines.setdefault(repr(record.get(key)), number)) != number:
                    raise InputError(f"{origin} repeats the result on line {first}: delete one of them")
                yield offset, record
            offset += len(line)


def end_last_line(path: Path) -> None:
    """Get ready to append to a file that `read` has accepted."""
    if path.exists():
        with path.open("r+b") as file:
            for line in deque(file, maxlen=1):
                if _is_cut(line):
                    file.truncate(file.tell() - len(line))
                elif not line.endswith(b"\n"):
                    file.write(b"\n")


def append(path: Path, lines: Iterable[str]) -> None:
    with naming_file(path):
        write(path, "ab", map(str.encode, lines))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs from writing to a file. The system frees the lock when a run is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is writing to {path}") from None
    with lock:
        yield


def _is_cut(line: bytes) -> bool:
    """Whether a line begins like one of our records, and ends before its object does."""
    if line.endswith(b"\n") or not any(start.startswith(line[: len(start)]) for start in _STARTS):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode("latin-1"))
    except ValueError:
        return line.isascii()
    return False


def _foreign(origin: str) -> InputError:
    return InputError(f"{origin} is damaged, or was not written by sbs-decode")
