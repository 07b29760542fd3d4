"""Text files with one sentence per line."""

import io
import mimetypes
import sys
from collections.abc import Iterable, Iterator, Sequence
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
    return aligned([whole_lines(stream_text(path, encoding), path) for path in paths], paths)


def aligned(files: Sequence[list[str]], paths: Sequence[FilePath]) -> list[list[str]]:
    counts = [max(number for number, line in enumerate(lines, 1) if line) for lines in files]
    count = max(counts)
    for path, lines in zip(paths, files, strict=True):
        if len(lines) < count:
            raise InputError(
                f"the line counts differ: {file_name(paths[counts.index(count)])} has {count} "
                f"and {file_name(path)} has {len(lines)}"
            )
    return [lines[:count] for lines in files]


def stream_text(path: FilePath, encoding: str) -> Iterator[str]:
    """The text of a file of any size, in pieces that each run to a line end of any kind."""
    problem = f"{file_name(path)} is not {encoding} text"
    advice = "set `encoding` to the one it has, such as cp1252 or utf-16, or unpack or export it"
    if compression := mimetypes.guess_type(path)[1]:
        problem, advice = f"{path} is a {compression} file", "unpack it first"
    line, has_text = 1, False
    with nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as file:
        try:
            text = io.TextIOWrapper(file, encoding, newline="")
        except LookupError:
            raise InputError(f"unknown text encoding {encoding!r}") from None
        try:
            while piece := text.readline(MAX_BYTES + 1):
                if "\0" in piece:  # UTF-16 without a byte-order mark is often valid UTF-8
                    raise InputError(f"{problem} (it holds NUL bytes): {advice}")
                line, has_text = line + piece.endswith("\n"), has_text or bool(bare(piece))
                yield piece
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise InputError(
                f"{problem} (byte {error.object[error.start]:#04x} on line {line}): {advice}"
            ) from None
        except UnicodeError as error:
            raise InputError(f"{problem} ({error}): {advice}") from None
        finally:
            text.detach()  # it would close standard input
    if not has_text:
        raise InputError(f"{file_name(path)} is empty")


def whole_lines(pieces: Iterable[str], path: FilePath) -> list[str]:
    """All lines of a file that is small enough to hold, given its `stream_text`."""
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece.encode(errors="replace"))) > MAX_BYTES:
            raise InputError(
                f"{file_name(path)} is larger than the limit of {MAX_BYTES // 10**6} MB: split it"
            )
        kept.append(piece)
    text = "".join(kept)
    # Not `splitlines`, which also splits at U+2028, U+0085 and a stray carriage return inside a sentence.
    inner = text.rstrip()
    end = "\n" if "\n" in (inner if "\r" in inner else text) else "\r"
    return [*map(bare, text.removesuffix(end).split(end))]


def bare(line: str) -> str:
    """Files that were joined have a byte-order mark on later lines too."""
    return line.lstrip("\ufeff").rstrip()


def file_name(path: FilePath) -> str:
    return "standard input" if path == STDIN else str(path)
