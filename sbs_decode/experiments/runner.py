"""Run an experiment's tasks on one process or several, and resume where it stopped."""

import platform
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from sbs_decode.errors import InputError
from sbs_decode.experiments.config import Config
from sbs_decode.experiments.data import Sentence, load_sentences
from sbs_decode.experiments.experiment import Experiment, Task
from sbs_decode.experiments.store import Record, Store
from sbs_decode.experiments.translator import Translator
from sbs_decode.jobs.identity import digest, versions
from sbs_decode.jobs.loading import model_revision
from sbs_decode.jobs.memory import free_memory
from sbs_decode.jobs.model import TextModel
from sbs_decode.jobs.parallel import choose_tokenizer
from sbs_decode.jobs.processes import joined_processes
from sbs_decode.jobs.progress import progress_bar
from sbs_decode.writing import naming_file

_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "sacrebleu")


def decode(experiment: Experiment, config: Config) -> bool:
    """Decode whatever `config.out` still lacks. Return whether this process is the one that writes there."""
    with joined_processes() as processes:
        source, target = config.data.stated_languages
        sentences = experiment.choose(load_sentences(config.data), config)
        # References that BLEU cannot split are refused now rather than after hours of decoding.
        choose_tokenizer({sentence.line: [sentence.reference] for sentence in sentences}, target)
        model = TextModel.load(config.model, processes.device(), config.dtype, source, target)
        settings = model.configure(config.settings, config.chat)
        identity = _identity(config, experiment.name, sentences, model)
        processes.check_same(identity)
        store, is_main = Store(Path(config.out), experiment.name), processes.is_main
        with store.locked() if is_main else nullcontext():
            finished = processes.from_main(store.finished(identity) if is_main else set())
            free_bytes = min(processes.gather(free_memory(model.model.device)))
            tasks = experiment.tasks(Translator(model, sentences, config), config, free_bytes)
            processes.check_same({"the split into batches": digest([task.ids for task in tasks])})
            # A task that was stored in part is run whole, so that it rounds as it would have the first time.
            pending = [task for task in tasks if not finished.issuperset(task.ids)]
            if pending and is_main:
                record: Record = {"experiment": experiment.name, "identity": identity, "settings": settings}
                record |= {"results": sum(len(task.ids) for task in tasks), "config": config.model_dump()}
                store.begin(record, _environment(model.model.device, processes.count))
            total = _work(tasks)
            with progress_bar(experiment.progress_label, total, total - _work(pending), is_main) as advance:
                for done, results in processes.in_rounds(pending, lambda task: task.run()):
                    if is_main:
                        store.append(result for result in results if result["id"] not in finished)
                    advance(_work(done))
        return is_main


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
        return experiment.report(results, record, choose_tokenizer(references, language), config)


def _identity(config: Config, experiment: str, sentences: Sequence[Sentence], model: TextModel) -> Record:
    """A run may add only to results with the same identity, which holds only what decides them."""
    return {
        "model_revision": model_revision(config.model),
        "sentences_digest": digest(sentences),
        "languages": config.data.languages,
        "language_tags": list(model.languages) if any(model.languages) else None,
        "settings": config.settings or None,
        "chat": config.chat or None,
        **config.model_dump(include={"prefix", "dtype", "seed"}),
        **getattr(config, experiment).model_dump(exclude={"batch_size", "estimators"}),
    }


def _environment(device: torch.device, processes: int) -> Record:
    return {
        "versions": {"python": platform.python_version()} | versions(*_LIBRARIES),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": processes,
    }


def _work(tasks: Sequence[Task]) -> int:
    return sum(task.work for task in tasks)
