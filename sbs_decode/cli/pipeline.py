"""The steps that `sample` and `evaluate` share: read, load, prompt, draw in batches, describe, write."""

import math
import secrets
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

from sbs_decode.cli import options
from sbs_decode.cli.errors import note
from sbs_decode.cli.job import Job
from sbs_decode.cli.outputs import JSON_LINES, Output, open_output
from sbs_decode.cli.records import Record, with_carried_fields
from sbs_decode.cli.signals import uninterrupted
from sbs_decode.errors import FailedInputError, InputError
from sbs_decode.jobs.identity import digest, versions
from sbs_decode.jobs.journal import FORMAT_VERSION
from sbs_decode.jobs.loading import model_revision
from sbs_decode.jobs.memory import Halving, free_memory, inputs_that_fit
from sbs_decode.jobs.model import TextModel, batches
from sbs_decode.jobs.processes import Processes, joined_processes
from sbs_decode.jobs.progress import progress_bar
from sbs_decode.jobs.served import ServedModel
from sbs_decode.jobs.settings import MINIMA
from sbs_decode.samples import Samples
from sbs_decode.samples.lines import run_of
from sbs_decode.text.prompts import Prompt


def run(args: Namespace, read_job: Callable[[Namespace], Job]) -> None:
    with joined_processes() as processes:
        if processes.count > 1 and options.reads_standard_input(args):
            raise InputError("several processes cannot share standard input: give them a file")
        options.check_server_options(args, processes.count)
        job = read_job(args)
        opened = (
            open_output(args.output, job.format or JSON_LINES) if processes.is_main else nullcontext(Output())
        )
        with opened as output:
            _decode(args, job, output, processes)


def _decode(args: Namespace, job: Job, output: Output, processes: Processes) -> None:
    model = _load_model(args, processes)
    job.check(model)
    contents = [each.content for each in job.inputs]
    prompts = model.encode(
        contents,
        max_new_tokens=args.max_new_tokens,
        template_arguments=[each.template_arguments for each in job.inputs],
        **options.prompt_settings(args),
    )
    # With special tokens, a text may be a chat that is already rendered.
    is_chat = args.chat or args.system is not None or args.special_tokens or list in map(type, contents)
    configured = model.configure(given := options.checkpoint_settings(args), is_chat)
    for name in MINIMA:
        if configured.get(name) and given.keys().isdisjoint(MINIMA) and processes.is_main:
            note(f"the checkpoint sets {name} to {configured[name]}, which --min-new-tokens 0 turns off")
    drawn_seed = processes.from_main(secrets.randbits(32) if output.seed is None else output.seed)
    settings = {"seed": drawn_seed, "max_new_tokens": model.output_limit(args.max_new_tokens)}
    settings |= options.sampling_settings(args)
    origin = _origin(args, job, model, prompts, settings | configured)
    processes.check_same(run_of(origin))
    arguments = {"tokenizer": model.tokenizer, **settings}

    def record(line: int, fields: Record) -> Record:
        content, carried, _ = job.inputs[line - 1]
        place = {"format_version": FORMAT_VERSION, "line": line, "input": content}
        return with_carried_fields(place | fields | origin, carried)

    def describe(batch: Sequence[Prompt], samples: Samples) -> list[Record]:
        described = job.describe(samples, samples.texts(model.tokenizer), [prompt.line for prompt in batch])
        return [record(prompt.line, fields) for prompt, fields in zip(batch, described, strict=True)]

    def draw(batch: Sequence[Prompt]) -> list[Record]:
        own = job.arguments_for([prompt.line for prompt in batch])
        try:
            return describe(batch, model.sample(batch, **arguments, **own))
        except InputError as error:
            if not isinstance(failed := error.__cause__, FailedInputError) or not failed.failures:
                raise
        kept = describe([batch[at] for at in failed.finished], failed.samples) if failed.finished else []
        marks = {batch[at].line: (job.blank or {}) | {"error": why} for at, why in failed.failures.items()}
        return [*kept, *map(record, marks, marks.values())]

    blank_lines = set(range(1, len(contents) + 1)) - {prompt.line for prompt in prompts}
    blanks = {line: job.blank and record(line, job.blank) for line in blank_lines}
    done, errors = set(), {}
    for earlier in output.begin(run_of(origin), blanks, job.signatures):
        done.add(earlier["line"])
        job.collect(earlier)
    done = processes.from_main(done) - blank_lines

    with progress_bar(job.label, len(prompts), len(done), processes.is_main) as advance:

        def store(records: list[Record]) -> None:
            records = [each for each in records if each["line"] not in done]
            errors.update({each["line"]: each["error"] for each in records if "error" in each})
            with uninterrupted():
                output.add([each for each in records if job.blank or "error" not in each])
            for each in records:
                if "error" not in each:
                    job.collect(each)
            advance(len(records))

        if isinstance(model, ServedModel):
            missing = [prompt for prompt in prompts if prompt.line not in done]
            arguments |= job.arguments_for([prompt.line for prompt in missing])
            model.sample_each(
                missing, lambda prompt, samples: store(describe([prompt], samples)), **arguments
            )
        else:
            # `min_length` counts the prompt, and would count its padding.
            size = 1 if "min_length" in configured else processes.from_main(args.batch_size)
            found = batches(prompts, args.k, size, _room(args, model, len(prompts), processes))
            # A batch that was stored in part runs whole, so that it rounds as it would have the first time.
            pending = [batch for batch in found if {each.line for each in batch} - done]
            for _, records in processes.in_rounds(pending, Halving(draw)):
                store(records)
    # A mean would leave out the lines that failed.
    if processes.is_main and (job.blank or not errors):
        summary = job.summary(origin["settings"])
        output.finish(summary and summary | origin)
    if errors:
        first, *others = sorted(errors)
        more = f". {len(others)} more failed, from line {others[0]} on" if others else ""
        raise InputError(f"line {first} {errors[first]}{more}. Any other lines are done")


def _load_model(args: Namespace, processes: Processes) -> TextModel:
    if args.server is not None:
        return ServedModel.connect(args.server, args.model, args.checkpoint, args.batch_size)
    device = processes.device(args.device)
    return TextModel.load(args.model, device, args.dtype, args.source_lang, args.target_lang)


def _origin(
    args: Namespace, job: Job, model: TextModel, prompts: list[Prompt], settings: dict[str, Any]
) -> Record:
    """The part of every record that says how to make it again."""
    languages = {"source_lang": model.languages.source, "target_lang": model.languages.target}
    if isinstance(model, ServedModel):  # a server tells neither its revision nor its dtype
        revision, dtype = f"vllm:{model.model.backend.checkpoint}", None
        settings = settings | {"served_model": model.model.backend.model}
    else:
        revision, dtype = model_revision(args.model), str(model.model.dtype).removeprefix("torch.")
    settings = settings | options.prompt_settings(args) | {"dtype": dtype} | languages | job.settings
    return {
        "model": args.model,
        "model_revision": revision,
        "inputs_digest": digest([job.inputs, prompts, job.references]),
        "inputs_count": len(job.inputs),
        "settings": {name: value for name, value in settings.items() if value is not None},
        "versions": versions("transformers", "torch"),
    }


def _room(args: Namespace, model: TextModel, count: int, processes: Processes) -> Callable[[int], int] | None:
    """How many inputs of a length the fullest accelerator has room for. None on a CPU."""
    if not (free_bytes := min(processes.gather(free_memory(model.model.device)))):
        return None
    limit, share = model.output_limit(args.max_new_tokens), math.ceil(count / processes.count)
    return cache(lambda length: min(share, inputs_that_fit(model.model, free_bytes, args.k, length + limit)))
