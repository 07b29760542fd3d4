"""Run an experiment's tasks on the processes that `accelerate launch` started, and resume where it stopped.

Only the main process touches the results, so the machines need no shared disk.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from sbs_decode.errors import InputError
from sbs_decode.experiments import provenance
from sbs_decode.experiments.config import Config
from sbs_decode.experiments.data import load_sentences
from sbs_decode.experiments.experiment import Experiment, Task
from sbs_decode.experiments.store import Result, Store
from sbs_decode.experiments.translator import Translator
from sbs_decode.text.files import naming_file
from sbs_decode.text.model import TextModel
from sbs_decode.text.parallel import choose_tokenizer

ProgressBar = Callable[[str, int, int], AbstractContextManager[Callable[[int], None]]]
"""Given a description, the total and the part already done, yields a function that advances the bar."""


def decode(experiment: Experiment, config: Config, progress_bar: ProgressBar) -> bool:
    """Decode whatever `config.out` still lacks. Return whether this process is the one that writes there."""
    with _processes() as state:
        with state.local_main_process_first():  # one download per machine
            sentences = experiment.choose(load_sentences(config.data), config)
            references = {sentence.line: [sentence.reference] for sentence in sentences}
            choose_tokenizer(references, config.data.stated_languages[1])  # fails now rather than at the end
            text_model = TextModel.load(
                config.model, state.device, config.dtype, *config.data.stated_languages
            )
        store = Store(Path(config.out), experiment.name)
        version = _from_main(store.decoding_version() if state.is_main_process else None)
        tasks = experiment.tasks(sentences, Translator(text_model, config.prefix, version), config)
        if not state.is_main_process:
            for _ in _in_rounds(_pending(tasks, _from_main(None)), state):
                pass
            return False

        record = provenance.record(config, experiment.name, sentences, sum(len(task.ids) for task in tasks))
        record["decoding_version"] = version
        if any(text_model.languages):
            record["identity"]["language_tags"] = list(text_model.languages)
        with store.locked():
            finished = store.finished_ids(record["identity"])
            pending = _pending(tasks, _from_main(finished))
            if pending:
                store.begin(record, provenance.environment(state.device, state.num_processes))
            total = _work(tasks)
            with progress_bar(experiment.progress_label, total, total - _work(pending)) as advance:
                for done, results in _in_rounds(pending, state):
                    store.append(result for result in results if result["id"] not in finished)
                    advance(_work(done))
        return True


def report(experiment: Experiment, config: Config) -> list[Path]:
    """Write the tables and figures of a finished run from its raw results, and return their paths."""
    store = Store(Path(config.out), experiment.name)
    record, results = store.record(), list(store.results())
    if len(results) != record["results"]:
        raise InputError(
            f"{store.results_path} holds {len(results)} of {record['results']} results: "
            "run without `redraw` to finish it"
        )
    # The order on disk depends on the batch size, and must not steer the bootstrap.
    results.sort(key=lambda result: result["id"])
    language = record["config"]["data"]["languages"].partition("-")[2]
    references = {result["line"]: [result["reference"]] for result in results}
    if language == "fr":  # the default, which a run on files may have left in place by mistake
        language = config.data.stated_languages[1] or language
    with naming_file(store.folder):
        return experiment.report(results, record, choose_tokenizer(references, language), store.folder)


@contextmanager
def _processes() -> Iterator[PartialState]:
    state = PartialState(cpu=not torch.accelerator.is_available())
    if (neighbours := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // neighbours)))
    yield state
    state.destroy_process_group()


def _from_main(value: Any) -> Any:
    return broadcast_object_list([value])[0]


def _pending(tasks: Sequence[Task], finished: set[str]) -> list[Task]:
    """A task that was stored in part is run whole, so that it rounds as it would have the first time."""
    return [task for task in tasks if not finished.issuperset(task.ids)]


def _in_rounds(tasks: Sequence[Task], state: PartialState) -> Iterator[tuple[Sequence[Task], list[Result]]]:
    """Give each process one task at a time, and yield the round's tasks with all their results."""
    for start in range(0, len(tasks), state.num_processes):
        share = tasks[start : start + state.num_processes]
        own = share[state.process_index].run() if state.process_index < len(share) else []
        yield share, gather_object(own)


def _work(tasks: Sequence[Task]) -> int:
    return sum(task.work for task in tasks)
