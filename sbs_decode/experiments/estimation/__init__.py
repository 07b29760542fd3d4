"""How well each estimator finds a sentence's expected BLEU and its entropy."""

from functools import partial
from pathlib import Path

from sbs_decode.experiments.estimation.decoding import choose, tasks
from sbs_decode.experiments.estimation.figures import draw_errors, draw_estimates
from sbs_decode.experiments.estimation.summary import summarize
from sbs_decode.experiments.experiment import Experiment
from sbs_decode.experiments.reporting import caption, save_figure, save_table
from sbs_decode.experiments.store import Record, Result


def report(results: list[Result], record: Record, tokenize: str, folder: Path) -> list[Path]:
    settings = record["identity"]
    summary = summarize(results, settings["sizes"], tokenize)
    note = f"{settings['repetitions']:,} repetitions. {caption(record, tokenize, summary)}"
    return [
        save_table(summary, folder / "estimation.csv"),
        *save_figure(partial(draw_estimates, summary, "bleu", note), folder / "estimation-bleu"),
        *save_figure(partial(draw_estimates, summary, "entropy", note), folder / "estimation-entropy"),
        *save_figure(partial(draw_errors, summary, note), folder / "estimation-error"),
    ]


EXPERIMENT = Experiment("estimation", "Sequences", choose, tasks, report)
