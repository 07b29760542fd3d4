"""Run an experiment's tasks on one process or several, and resume where it stopped."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from sbs_decode.errors import InputError
from sbs_decode.experiments import provenance
from sbs_decode.experiments.config import Config
from sbs_decode.experiments.data import Sentence, load_sentences
from sbs_decode.experiments.experiment import Experiment, Task
from sbs_decode.experiments.store import Store
from sbs_decode.experiments.translator import Translator
from sbs_decode.jobs.identity import digest
from sbs_decode.jobs.memory import free_memory
from sbs_decode.jobs.processes import Processes, joined_processes
from sbs_decode.text.files import naming_file
from sbs_decode.text.model import TextModel
from sbs_decode.text.parallel import choose_tokenizer

ProgressBar = Callable[[str, int, int, bool], AbstractContextManager[Callable[[int], None]]]
"""Given a description, the total, the part done and whether to show, gives a function that advances it."""


def decode(experiment: Experiment, config: Config, progress_bar: ProgressBar) -> bool:
    """Decode whatever `config.out` still lacks. Return whether this process is the one that writes there."""
    with joined_processes() as processes:
        sentences, text_model = _load(experiment, config, processes)
        identity = provenance.identity(config, experiment.name, sentences, text_model.languages)
        processes.check_same(identity)
        store, is_main = Store(Path(config.out), experiment.name), processes.is_main
        with store.locked() if is_main else nullcontext():
            finished, version = processes.from_main(store.progress(identity) if is_main else (set(), 0))
            free_bytes = min(processes.gather(free_memory(text_model.model.device)))
            tasks = experiment.tasks(
                sentences, Translator(text_model, config.prefix, version, free_bytes), config
            )
            processes.check_same({"the split into batches": digest([task.ids for task in tasks])})
            # A task that was stored in part is run whole, so that it rounds as it would have the first time.
            pending = [task for task in tasks if not finished.issuperset(task.ids)]
            if pending and is_main:
                record = {"experiment": experiment.name, "identity": identity, "decoding_version": version}
                record |= {"results": sum(len(task.ids) for task in tasks), "config": config.model_dump()}
                store.begin(record, provenance.environment(text_model.model.device, processes.count))
            total = _work(tasks)
            with progress_bar(experiment.progress_label, total, total - _work(pending), is_main) as advance:
                for done, results in processes.in_rounds(pending, lambda task: task.run()):
                    if is_main:
                        store.append(result for result in results if result["id"] not in finished)
                    advance(_work(done))
        return is_main


def _load(experiment: Experiment, config: Config, processes: Processes) -> tuple[list[Sentence], TextModel]:
    source, target = config.data.stated_languages
    with processes.one_per_machine_first():
        sentences = experiment.choose(load_sentences(config.data), config)
        # References that BLEU cannot split are refused now rather than after hours of decoding.
        choose_tokenizer({sentence.line: [sentence.reference] for sentence in sentences}, target)
        return sentences, TextModel.load(config.model, processes.device(), config.dtype, source, target)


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


def _work(tasks: Sequence[Task]) -> int:
    return sum(task.work for task in tasks)
