"""`sbs-decode sample`: k distinct outputs for each line of text."""

import os
import sys
from argparse import Namespace
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from sbs_decode.cli import choosing, options, pipeline
from sbs_decode.cli.errors import note
from sbs_decode.cli.formats import Format, mbr_line, nbest_lines
from sbs_decode.cli.functions import Function
from sbs_decode.cli.job import Job
from sbs_decode.cli.records import Record
from sbs_decode.cli.tables import samples_table
from sbs_decode.errors import InputError
from sbs_decode.estimators.mbr import minimum_bayes_risk
from sbs_decode.estimators.metrics import UnsplitTextError, sentence_scores
from sbs_decode.jobs.files import STDIN, read_lines
from sbs_decode.jobs.inputs import Input, parse_inputs
from sbs_decode.jobs.model import TextModel
from sbs_decode.samples import Samples
from sbs_decode.samples.lines import to_records


def run(args: Namespace) -> None:
    pipeline.run(args, Sampling)


class Sampling(Job):
    label = "Sampling"

    def __init__(self, args: Namespace) -> None:
        self._names_languages = bool(args.source_lang or (args.target_lang and args.metric != "bleu"))
        self.inputs = _read_inputs(args)
        self._arguments = choosing.arguments(args, self.inputs)
        self.format = {
            "table": Format(partial(samples_table, for_file=args.output is not None)),
            "mbr": Format(mbr_line, is_numbered=False),
            "nbest": Format(nbest_lines),
        }.get(options.output_format(args))
        self.settings = choosing.settings(args, self._arguments)
        self._format_name = args.format
        self._noted: defaultdict[str, list[int]] = defaultdict(list)
        self.blank = {"samples": [], "threshold": None, "log_unsampled_mass": None, "capped": False}
        if args.format == "mbr":
            metric = self.settings["mbr"] = args.metric or "chrf"
            self.blank["mbr"], self._language = "", args.target_lang
            self._utility: Any = metric if metric in ("bleu", "chrf") else _utility(metric)
        elif args.metric:
            raise InputError("--metric chooses the output of --format mbr: to score the outputs, use `score`")

    def check(self, model: TextModel) -> None:
        if self._names_languages and not any(model.languages):
            raise InputError(
                "this model has no language tags, so --source-lang and --target-lang would change nothing: "
                "if it takes an instruction, give that with --prefix"
            )

    def arguments_for(self, lines: list[int]) -> Record:
        return choosing.for_lines(self._arguments, lines)

    def describe(self, samples: Samples, texts: list[list[str]], lines: list[int]) -> list[Record]:
        records = to_records(samples, texts)
        if "mbr" in self.settings:
            sources = (
                [(line, self.inputs[line - 1].content) for line in lines] if callable(self._utility) else None
            )
            try:
                decisions = minimum_bayes_risk(
                    samples, texts, self._utility, sources=sources, trg_lang=self._language
                )
            except UnsplitTextError as error:
                raise InputError("BLEU cannot split the outputs into words: give --target-lang") from error
            for record, decision in zip(records, decisions, strict=True):
                record["mbr"] = decision.text
        return records

    def collect(self, record: Record) -> None:
        notes = {"--max-draws left {} with fewer than k distinct texts": record["capped"]}
        if self._format_name in ("mbr", "nbest"):  # the other formats mark each such output
            cut = [each["text"] for each in record["samples"] if each["truncated"]]
            notes["--max-new-tokens cut off some candidates for {}"] = bool(cut)
            notes["--max-new-tokens cut off the chosen output for {}"] = record.get("mbr") in cut
        for message in filter(notes.get, notes):
            self._noted[message].append(record["line"])

    def summary(self, settings: Record) -> None:
        for message, lines in sorted(self._noted.items()):
            listed = ", ".join(map(str, sorted(lines)[:10])) + ", ..." * (len(lines) > 10)
            note(message.format(f"{len(lines)} of the inputs") + f" (line {listed})")


def _read_inputs(args: Namespace) -> list[Input]:
    if not args.texts:
        if not args.file and sys.stdin.isatty():
            raise InputError("no input: give TEXT or --file, or pipe lines in")
        path = args.file or STDIN
        return parse_inputs(read_lines(path, args.encoding), path, args.field)
    if args.file:
        raise InputError("give the inputs as arguments or with --file, not both")
    if name := next((text for text in args.texts if text == STDIN or os.path.isfile(text)), None):
        raise InputError(f"{name} names a file: read it with -f {name}, or pipe in a text that is meant so")
    if args.field is not None:
        raise InputError("--field reads JSON Lines, so give a file with -f, or pipe it in")
    if not any(text.strip() for text in args.texts):
        raise InputError("the input is empty")
    return [Input(text, {}) for text in args.texts]


def _utility(name: str) -> Any:
    """The function from candidates, references and the source to their matrix. Higher is better."""
    function = Function(name) if ":" in name else None

    def utility(candidates: list[str], references: list[str], source: tuple[int, Any]) -> Any:
        if function is None:
            return -sentence_scores([candidates] * len(references), references, "ter").values.T
        line, content = source
        triples = [(text, reference, content) for text in candidates for reference in references]
        return torch.tensor(function(triples, f"line {line}"), dtype=torch.float64).view(len(candidates), -1)

    return utility
