"""What a command gives to the pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from sbs_decode.cli.formats import Format
from sbs_decode.cli.records import Record
from sbs_decode.jobs.inputs import Input
from sbs_decode.jobs.model import TextModel
from sbs_decode.samples import Samples


class Job(ABC):
    """Its constructor reads and checks the files, before a model that may take minutes is loaded."""

    label: str
    """Of the progress bar."""
    inputs: list[Input]
    references: Sequence[Sequence[str]] = ()
    signatures: Mapping[str, str] = {}
    """Those of its metrics."""
    settings: Record
    """The command's own options that shape its records. A run resumes only with the same ones."""
    format: Format | None
    """None for JSON Lines."""
    blank: Record | None = None
    """The fields of a blank line, if it gets a record."""

    @abstractmethod
    def describe(self, samples: Samples, texts: list[list[str]], lines: list[int]) -> list[Record]:
        """For each input of a batch, the fields of its record. `texts` are `samples.texts`."""

    @abstractmethod
    def arguments_for(self, lines: list[int]) -> Record:
        """Further arguments of `sample` for these lines."""

    def check(self, model: TextModel) -> None:  # noqa: B027
        """Refuse options that do not suit the model."""

    @abstractmethod
    def collect(self, record: Record) -> None:
        """Take note of a record for the summary, whichever process or earlier start wrote it."""

    @abstractmethod
    def summary(self, settings: Record) -> Record | None:
        """The fields of a last record, about all lines of a run with these `settings`."""
