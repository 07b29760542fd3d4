"""Write files so that a kill or a full disk loses nothing."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def naming_file(path: object) -> Iterator[None]:
    """Add the file's name to an error that has none, as that of a full disk."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def write(path: Path, mode: str, chunks: Iterable[bytes]) -> None:
    with path.open(mode) as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """The file has either its old content or all of the new."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with naming_file(path):
            write(draft, "wb", chunks)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
