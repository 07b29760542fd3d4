"""Where records go: to standard output, or to a file from which a run resumes.

Inputs are batched by length, so their records arrive out of order.
"""

import io
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from sbs_decode.cli.errors import note
from sbs_decode.cli.formats import Format
from sbs_decode.cli.records import Record
from sbs_decode.cli.signals import uninterrupted
from sbs_decode.errors import InputError
from sbs_decode.jobs import journal
from sbs_decode.jobs.identity import differences
from sbs_decode.samples.lines import has_error, run_of
from sbs_decode.writing import naming_file, replace_file

JSON_LINES = Format(journal.dump)
Blanks = Mapping[int, Record | None]
"""The blank lines, with their records if they get any."""

_LAST = math.inf  # the place of a summary, which has no line
_RUN_FIELDS = {"model_revision", "inputs_digest", "settings"}
_ADVICE = "choose another `output`"


class Output:
    """The steps of writing a run. This base discards everything, for a process that only decodes."""

    seed: int | None = None
    """That of the run to resume."""

    def begin(self, run: Record, blanks: Blanks, signatures: Mapping[str, str]) -> Iterator[Record]:
        """Yield the records of earlier starts of this run. `signatures` are those of its metrics."""
        return iter(())

    def add(self, records: Sequence[Record]) -> None:
        """Keep some decoded lines."""

    def finish(self, summary: Record | None) -> None:
        """Complete the output, once every line is decoded."""


@contextmanager
def open_output(name: str | None, format: Format) -> Iterator[Output]:
    if name is None:
        stream = _Stream(format)
        try:
            yield stream
        finally:
            stream.write_waiting()
    else:
        path = Path(name)
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file: {_ADVICE}")
        path = path.resolve() if path.is_symlink() else path
        with journal.locked(path):
            yield _File(path, format)


class _Stream(Output):
    """Writes each record once all earlier ones are written."""

    def __init__(self, format: Format) -> None:
        self._format = format
        self._waiting: dict[int, Record] = {}
        self._next_line = 1
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8")

    def begin(self, run: Record, blanks: Blanks, signatures: Mapping[str, str]) -> Iterator[Record]:
        self._blanks = blanks
        return iter(())

    def add(self, records: Sequence[Record]) -> None:
        self._waiting |= {record["line"]: record for record in records}
        while (line := self._next_line) in self._waiting or line in self._blanks:
            self._next_line += 1
            self._write(self._waiting.pop(line, None) or self._blanks[line])

    def finish(self, summary: Record | None) -> None:
        with uninterrupted():
            self._write(summary)

    def write_waiting(self) -> None:
        """A run that ends early keeps what it has decoded."""
        with uninterrupted():
            for line in sorted(self._waiting) if self._format.is_numbered else ():
                self._write(self._waiting[line])
            if text := self._format.held_back():
                print(text, end="", flush=True)

    def _write(self, record: Record | None) -> None:
        if record:
            with naming_file("standard output"), tqdm.external_write_mode():
                print(self._format.render(record), end="", flush=True)


class _File(Output):
    """Appends records as they arrive, and sorts them at the end.

    Each record names its run, so JSON Lines need no second file. Any other format keeps the records beside
    it, and is written from them at the end.
    """

    def __init__(self, path: Path, format: Format) -> None:
        self._path, self._format = path, format
        self._records_path = path if format is JSON_LINES else path.with_name(f"{path.name}.records.jsonl")
        if first := next(self._read(), None):
            self.seed = first[1]["settings"].get("seed")
        else:
            self._check_text()

    def begin(self, run: Record, blanks: Blanks, signatures: Mapping[str, str]) -> Iterator[Record]:
        self._missing = dict(blanks)
        self._has_summary, count = False, 0
        kept, has_failed = [], False
        for offset, record in self._read():
            if changes := differences(run_of(record), run):
                raise InputError(f"{self._records_path} holds a different run ({changes}): {_ADVICE}")
            if has_error(record):
                has_failed = True
                continue
            kept.append(offset)
            if "line" in record:
                self._missing.pop(record["line"], None)
                count += 1
                yield record
            elif changes := differences(record.get("signatures", {}), signatures):
                raise InputError(f"{self._records_path} was scored in another way ({changes}): {_ADVICE}")
            else:
                self._has_summary = True
        if count and not self._has_summary and any(":" in metric for metric in signatures):
            note(f"{count} lines keep their scores: if your function now gives others, choose a new --output")
        self._check_text()
        journal.end_last_line(self._records_path)
        if has_failed:  # those lines are tried again
            if self._format is not JSON_LINES:
                self._path.unlink(missing_ok=True)
            replace_file(self._records_path, self._lines_at(kept))

    def add(self, records: Sequence[Record]) -> None:
        journal.append(self._records_path, map(journal.dump, records))

    def finish(self, summary: Record | None) -> None:
        self.add([*filter(None, [*self._missing.values(), None if self._has_summary else summary])])
        offsets = {record.get("line", _LAST): offset for offset, record in self._read()}
        if list(offsets) != (lines := sorted(offsets)):
            replace_file(self._records_path, self._lines_at([offsets[line] for line in lines]))
        if self._format is not JSON_LINES:
            self._check_text()
            replace_file(self._path, self._text())

    def _read(self) -> Iterator[tuple[int, Record]]:
        try:
            for offset, record in journal.read(self._records_path, "line"):
                if not (record.keys() >= _RUN_FIELDS and isinstance(record["settings"], dict)):
                    raise InputError(f"{self._records_path} holds results that do not name their run")
                yield offset, record
        except InputError as error:
            raise InputError(f"{error}. It is left as it is: {_ADVICE}") from None

    def _lines_at(self, offsets: list[int]) -> Iterator[bytes]:
        with self._records_path.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                yield file.readline()

    def _text(self) -> Iterator[bytes]:
        return (self._format.render(record).encode() for _, record in self._read())

    def _check_text(self) -> None:
        """A file in another format is ours only if the records give it again."""
        if self._format is JSON_LINES or not self._path.exists():
            return
        with self._path.open("rb") as file:
            if not all(piece.startswith(file.read(len(piece))) for piece in self._text()) or file.read(1):
                raise InputError(f"{self._path} was not written by this run. It is left as it is: {_ADVICE}")
