"""How well each estimator finds a sentence's expected BLEU and its entropy."""

from functools import partial
from pathlib import Path

from sbs_decode.experiments.config import Config
from sbs_decode.experiments.estimation.decoding import choose, tasks
from sbs_decode.experiments.estimation.figures import draw_errors, draw_estimates
from sbs_decode.experiments.estimation.summary import mean_errors, summarize
from sbs_decode.experiments.experiment import Experiment
from sbs_decode.experiments.reporting import distinct, save_caption, save_figure, save_table
from sbs_decode.experiments.store import Record, Result


def report(results: list[Result], record: Record, tokenize: str, config: Config) -> list[Path]:
    settings, folder, shown = record["identity"], Path(config.out), config.estimation.estimators
    summary = summarize(results, settings["sizes"], tokenize)
    text = f"Sentences: {len(distinct(summary, 'line')):,}. Repetitions: {settings['repetitions']:,}."
    return [
        save_table(summary, folder / "estimation.csv"),
        save_table(mean_errors(summary), folder / "estimation-error.csv"),
        *save_figure(partial(draw_estimates, summary, shown, "bleu"), folder / "estimation-bleu"),
        *save_figure(partial(draw_estimates, summary, shown, "entropy"), folder / "estimation-entropy"),
        *save_figure(partial(draw_errors, mean_errors(summary), shown), folder / "estimation-error"),
        save_caption(text, record, tokenize, summary, folder),
    ]


EXPERIMENT = Experiment("estimation", "Sequences", choose, tasks, report)
