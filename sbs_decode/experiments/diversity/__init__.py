"""Translation quality against diversity, for several ways to get k translations."""

from pathlib import Path

from sbs_decode.experiments.config import Config
from sbs_decode.experiments.diversity.decoding import choose, tasks
from sbs_decode.experiments.diversity.figure import draw
from sbs_decode.experiments.diversity.measures import measure
from sbs_decode.experiments.diversity.summary import Bootstrap
from sbs_decode.experiments.experiment import Experiment
from sbs_decode.experiments.reporting import save_caption, save_figure, save_table
from sbs_decode.experiments.store import Record, Result


def report(results: list[Result], record: Record, tokenize: str, config: Config) -> list[Path]:
    bootstrap = Bootstrap(measure(results, record["identity"]["sizes"], tokenize))
    summary, folder = bootstrap.summary(), Path(config.out)
    return [
        save_table(summary, folder / "diversity.csv"),
        save_table(bootstrap.comparisons(), folder / "diversity-comparisons.csv"),
        *save_figure(lambda: draw(summary), folder / "diversity"),
        save_caption(f"Means over {len(results):,} sentences.", record, tokenize, summary, folder),
    ]


EXPERIMENT = Experiment("diversity", "Source tokens", choose, tasks, report)
