"""`sbs-decode sample`: k distinct outputs for each line of text."""

import os
import sys
from argparse import Namespace
from collections import defaultdict
from functools import partial

from sbs_decode.cli import choosing, options, pipeline
from sbs_decode.cli.errors import note
from sbs_decode.cli.formats import Format, mbr_line, nbest_lines
from sbs_decode.cli.job import Job
from sbs_decode.cli.records import Record, finite
from sbs_decode.cli.tables import samples_table
from sbs_decode.errors import InputError
from sbs_decode.estimators.mbr import minimum_bayes_risk
from sbs_decode.jobs.files import STDIN, read_lines
from sbs_decode.jobs.inputs import Input, parse_inputs
from sbs_decode.jobs.model import TextModel
from sbs_decode.samples import Samples

_ROW_FIELDS = ("text", "log_prob", "log_mass", "weight", "truncated", "gumbel", "tokens")


def run(args: Namespace) -> None:
    pipeline.run(args, Sampling)


class Sampling(Job):
    label = "Sampling"

    def __init__(self, args: Namespace) -> None:
        self._names_languages = bool(args.source_lang or args.target_lang)
        self._arguments = choosing.arguments(args)
        self.inputs = _read_inputs(args)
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
            self.settings["mbr"], self.blank["mbr"] = "chrf", ""

    def check(self, model: TextModel) -> None:
        if self._names_languages and not any(model.languages):
            raise InputError(
                "this model has no language tags, so --source-lang and --target-lang would change nothing: "
                "if it takes an instruction, give that with --prefix"
            )

    def arguments_for(self, lines: list[int]) -> Record:
        return self._arguments

    def describe(self, samples: Samples, texts: list[list[str]], lines: list[int]) -> list[Record]:
        records = _sample_fields(samples, texts)
        if "mbr" in self.settings:
            for record, decision in zip(records, minimum_bayes_risk(samples, texts), strict=True):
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

    def summary(self) -> None:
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


def _sample_fields(samples: Samples, texts: list[list[str]]) -> list[Record]:
    draws = samples.draws or samples
    records: list[Record] = [
        {"samples": []}
        | {name: finite(float(draws[name][index])) for name in ("threshold", "log_unsampled_mass")}
        | {"capped": capped}
        for index, capped in enumerate(samples.capped.tolist())
    ]
    log_masses = samples.log_masses.tolist()
    for row in samples.records():
        index, place = row["input"], row["row"]
        row.update(text=texts[index][place], log_mass=log_masses[index][place])
        records[index]["samples"].append({name: row[name] for name in _ROW_FIELDS})
    if (acceptance := samples.acceptance) is not None:
        for record, value in zip(records, acceptance.value.tolist(), strict=True):
            record["acceptance"] = value
    return records
