"""A run on disk: a record of how it was made, and its raw results as JSON Lines."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from sbs_decode.errors import InputError
from sbs_decode.jobs import journal
from sbs_decode.jobs.identity import differences
from sbs_decode.writing import replace_file

_DECODING_VERSION = 2  # of the rules for special tokens and length limits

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

    def locked(self) -> AbstractContextManager[None]:
        return journal.locked(self.results_path)

    def record(self) -> Record:
        return journal.parse(self.record_path.read_bytes(), str(self.record_path), "identity")

    def results(self) -> Iterator[Result]:
        return (result for _, result in journal.read(self.results_path, "id", "id"))

    def finished(self, identity: dict[str, Any]) -> set[str]:
        """The ids that an earlier start of this run finished. Files of anything else are an error."""
        ids = {result["id"] for result in self.results()}
        if ids or self.record_path.exists():
            record = self.record()
            ours = identity | {"decoding_version": _DECODING_VERSION}
            theirs = record["identity"] | {"decoding_version": record.get("decoding_version", 1)}
            if ids and (changes := differences(theirs, ours)):
                raise InputError(f"{self.folder} holds a different run ({changes}): choose another `out`")
        else:
            for path in self.folder.glob(f"{self.results_path.stem}*"):
                if path.suffix in (".csv", ".png", ".pdf", ".caption"):
                    raise InputError(f"{path} belongs to no run in its folder: choose another `out`")
        return ids

    def begin(self, record: Record, environment: dict[str, Any]) -> None:
        """Get ready to append, noting each different environment that adds to the results."""
        environments = self.record()["environments"] if any(self.results()) else []
        if environment not in environments:
            environments.append(environment)
        journal.end_last_line(self.results_path)
        record = record | {"decoding_version": _DECODING_VERSION, "environments": environments}
        replace_file(self.record_path, [journal.dump(record, indent=2).encode()])

    def append(self, results: Iterable[Result]) -> None:
        journal.append(self.results_path, (journal.dump(result, separators=(",", ":")) for result in results))
