"""Translation quality against diversity, for four ways to get k translations."""

from pathlib import Path

from sbs_decode.experiments.diversity.decoding import choose, tasks
from sbs_decode.experiments.diversity.figure import draw
from sbs_decode.experiments.diversity.measures import measure
from sbs_decode.experiments.diversity.summary import Bootstrap
from sbs_decode.experiments.experiment import Experiment
from sbs_decode.experiments.reporting import caption, save_figure, save_table
from sbs_decode.experiments.store import Record, Result


def report(results: list[Result], record: Record, tokenize: str, folder: Path) -> list[Path]:
    settings = record["identity"]
    bootstrap = Bootstrap(measure(results, settings["sizes"], tokenize))
    summary = bootstrap.summary()
    note = f"Means over {len(results):,} sentences, with 95% bootstrap intervals. "
    note += caption(record, tokenize, summary)
    return [
        save_table(summary, folder / "diversity.csv"),
        save_table(bootstrap.comparisons(), folder / "diversity-comparisons.csv"),
        *save_figure(lambda: draw(summary, note), folder / "diversity"),
    ]


EXPERIMENT = Experiment("diversity", "Source tokens", choose, tasks, report)
