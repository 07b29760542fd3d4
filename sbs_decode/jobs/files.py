"""Text files with one sentence per line."""

import mimetypes
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike

from sbs_decode.errors import InputError

MAX_BYTES = 100_000_000
STDIN = "-"

FilePath = str | PathLike[str]


def read_lines(path: FilePath, encoding: str = "utf-8") -> list[str]:
    """The lines of a file, or of standard input for "-", without trailing white space.

    Blank lines keep their place, except at the end of the file, where they are dropped.
    """
    return read_aligned([path], encoding)[0]


def read_aligned(paths: Sequence[FilePath], encoding: str = "utf-8") -> list[list[str]]:
    """The lines of files that correspond line by line, up to the last line that is not blank in all."""
    files = [_split(_read_text(path, encoding)) for path in paths]
    counts = [max(number for number, line in enumerate(lines, 1) if line) for lines in files]
    count = max(counts)
    for path, lines in zip(paths, files, strict=True):
        if len(lines) < count:
            raise InputError(
                f"the line counts differ: {file_name(paths[counts.index(count)])} has {count} "
                f"and {file_name(path)} has {len(lines)}"
            )
    return [lines[:count] for lines in files]


def _read_text(path: FilePath, encoding: str) -> str:
    with nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{file_name(path)} is larger than the limit of {MAX_BYTES // 10**6} MB: split it")
    problem = f"{file_name(path)} is not {encoding} text"
    advice = "set `encoding` to the one it has, such as cp1252 or utf-16, or unpack or export it"
    if compression := mimetypes.guess_type(path)[1]:
        problem, advice = f"{path} is a {compression} file", "unpack it first"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{problem} (byte {data[error.start]:#04x} on line {line}): {advice}") from None
    except (LookupError, UnicodeError):
        raise InputError(f"unknown text encoding {encoding!r}") from None
    if "\0" in text:  # UTF-16 without a byte-order mark is often valid UTF-8
        raise InputError(f"{problem} (it holds NUL bytes): {advice}")
    if not text.replace("\ufeff", "").strip():
        raise InputError(f"{file_name(path)} is empty")
    return text


def _split(text: str) -> list[str]:
    # Not `splitlines`, which also splits at U+2028, U+0085 and a stray carriage return inside a sentence.
    inner = text.rstrip()
    end = "\n" if "\n" in (inner if "\r" in inner else text) else "\r"
    # Files that were joined have a byte-order mark on later lines too.
    return [line.lstrip("\ufeff").rstrip() for line in text.removesuffix(end).split(end)]


def file_name(path: FilePath) -> str:
    return "standard input" if path == STDIN else str(path)
