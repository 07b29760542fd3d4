"""What an experiment provides to be run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from sbs_decode.experiments.config import Config
from sbs_decode.experiments.data import Sentence
from sbs_decode.experiments.store import Record, Result
from sbs_decode.experiments.translator import Translator


class Task(NamedTuple):
    """One search. Processes wait for each other, so tasks that follow one another should take as long."""

    ids: list[str]
    """Those of the results that `run` returns."""
    work: int
    """Its share of the progress bar."""
    run: Callable[[], list[Result]]


class Experiment(NamedTuple):
    name: str
    """Also its section of the config, and the stem of its files."""
    progress_label: str
    choose: Callable[[Sequence[Sentence], Config], list[Sentence]]
    tasks: Callable[[Translator, Config, int], list[Task]]
    """The number is the free bytes of the fullest accelerator, or 0 on a CPU."""
    report: Callable[[list[Result], Record, str, Config], list[Path]]
    """Given BLEU's tokenizer, writes tables and figures into `config.out`, and returns their paths."""
