"""Text files with one sentence per line."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike

from sbs_decode.errors import InputError

MAX_BYTES = 100_000_000
STDIN = "-"

_SIGNATURES = {
    b"\x1f\x8b": "a gzip file",
    b"BZh91AY": "a bzip2 file",
    b"\xfd7zXZ": "an xz file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"PK\x03\x04": "a zip file, such as a Word or Excel document",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
}

FilePath = str | PathLike[str]


def read_lines(path: FilePath, encoding: str = "utf-8") -> list[str]:
    """The lines of a file, or of standard input for "-", without trailing white space.

    Blank lines keep their place, except at the end of the file, where they are dropped.
    """
    text = _read_text(path, encoding).removeprefix("\ufeff").rstrip()
    if not text:
        raise InputError(f"{file_name(path)} is empty")
    # Not `splitlines`, which also splits at U+2028, U+0085 and a stray carriage return inside a sentence.
    return [line.rstrip() for line in text.split("\n" if "\n" in text else "\r")]


def read_aligned(paths: Sequence[FilePath], encoding: str = "utf-8") -> list[list[str]]:
    """The lines of each of several files that correspond line by line."""
    files = [read_lines(path, encoding) for path in paths]
    for path, lines in zip(paths, files, strict=True):
        if len(lines) != len(files[0]):
            raise InputError(
                f"the line counts differ: {file_name(paths[0])} has {len(files[0])} "
                f"and {file_name(path)} has {len(lines)}"
            )
    return files


@contextmanager
def naming_file(path: FilePath) -> Iterator[None]:
    """Add the file's name to an error that has none, as that of a full disk."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def _read_text(path: FilePath, encoding: str) -> str:
    with nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{file_name(path)} is larger than the limit of {MAX_BYTES // 10**6} MB: split it")
    if kind := next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None):
        raise InputError(f"{file_name(path)} is {kind}: unpack or export it to plain text first")
    problem = f"{file_name(path)} is not {encoding} text"
    advice = "set `encoding` to the one it has, such as cp1252 or utf-16"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{problem} (byte {data[error.start]:#04x} on line {line}): {advice}") from None
    except (LookupError, UnicodeError):
        raise InputError(f"unknown text encoding {encoding!r}") from None
    if "\0" in text:  # UTF-16 without a byte-order mark is often valid UTF-8
        raise InputError(f"{problem} (it holds NUL bytes): {advice}")
    return text


def file_name(path: FilePath) -> str:
    return "standard input" if path == STDIN else str(path)
