"""Sentences with their reference translations, and which of them an experiment uses."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from sbs_decode.errors import InputError
from sbs_decode.experiments.config import Data
from sbs_decode.jobs.files import read_aligned
from sbs_decode.jobs.parallel import check_aligned
from sbs_decode.text.strings import composed


class Sentence(NamedTuple):
    line: int
    """Its place in the test set, counted from 1."""
    source: str
    reference: str


def load_sentences(data: Data) -> list[Sentence]:
    """All pairs, but for those that are blank on both sides."""
    if data.dataset:
        sources, references = _read_dataset(data.dataset, data.languages)
    elif data.test_set:
        sources, references = _read_test_set(data.test_set, data.languages)
    else:
        sources, references = read_aligned([str(data.source), str(data.reference)], data.encoding)
    groups = [[text] if text else [] for text in references]
    check_aligned(sources, groups, str(data.source or data.dataset or data.test_set))
    pairs = enumerate(zip(sources, groups, strict=True), 1)
    return [Sentence(line, *map(composed, (source, *group))) for line, (source, group) in pairs if source]


def spread(sentences: Sequence[Sentence], count: int | None) -> list[Sentence]:
    """`count` sentences at even steps through the set, or all of them if there are no more than that."""
    count = min(count or len(sentences), len(sentences))
    return [sentences[(2 * step + 1) * len(sentences) // (2 * count)] for step in range(count)]


def _read_dataset(name: str, languages: str) -> tuple[list[str], list[str]]:
    import datasets

    source, target = languages.split("-")
    # WMT lists each pair in one direction only, such as fr-en for both French and English sources.
    pairs = datasets.get_dataset_config_names(name)
    pair = next((pair for pair in (languages, f"{target}-{source}") if pair in pairs), None)
    if pair is None:
        raise InputError(f"the data set {name} has no {languages} pair: it has {', '.join(pairs)}")
    if "test" not in datasets.get_dataset_split_names(name, pair):
        raise InputError(f"the data set {name} has no test split for {pair}")
    # Without streaming, every split is downloaded before one is picked.
    rows = list(datasets.load_dataset(name, pair, split="test", streaming=True))
    if not rows or "translation" not in rows[0]:
        raise InputError(f"the test split of {name} has no `translation` column, as WMT has")
    sources, references = ([row["translation"][side].rstrip() for row in rows] for side in (source, target))
    return sources, references


def _read_test_set(name: str, languages: str) -> list[list[str]]:
    import sacrebleu

    if name not in sacrebleu.DATASETS:
        raise InputError(f"sacrebleu has no test set {name!r}: `sacrebleu --list` names those it has")
    if languages not in (pairs := sacrebleu.get_langpairs_for_testset(name)):
        raise InputError(f"the test set {name} has no {languages} pair: it has {', '.join(pairs)}")
    # sacrebleu unpacks a test set on first use, which another process may be doing.
    with FileLock(Path(sacrebleu.utils.SACREBLEU_DIR, "unpacking.lock")):
        paths = [
            sacrebleu.get_source_file(name, languages),
            sacrebleu.get_reference_files(name, languages)[0],
        ]
    return read_aligned(paths)
