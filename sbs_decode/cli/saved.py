"""The files that `score` reads: the records of `sample`, or one output per line, and the references."""

from argparse import Namespace
from collections.abc import Iterable
from itertools import chain

from sbs_decode.cli.errors import note
from sbs_decode.cli.records import OUTPUT_FIELDS, SCORE_FIELDS, Record
from sbs_decode.errors import InputError
from sbs_decode.jobs.files import aligned, bare, file_name, read_aligned, stream_text, whole_lines
from sbs_decode.jobs.identity import digest
from sbs_decode.jobs.inputs import parse_inputs, parse_references, references_in
from sbs_decode.jobs.spool import Spool
from sbs_decode.samples.lines import Run

_ORIGIN = ("model", "model_revision", "inputs_digest", "inputs_count", "settings", "versions")
_OF_SCORING = ("level", "tokenize", "metrics", "extract", "control_variates", "keep_outputs")
_MARK = '"format_version":'
_CERTAIN = {"log_prob": 0.0, "gumbel": 0.0, "truncated": False, "tokens": []}


class Saved:
    """The whole file is checked, and copied to a spool, before a metric that may take hours starts."""

    origin: Record
    """The model, settings and versions of the run that drew the outputs."""
    references: list[list[str]]
    """Those of each line, from the first."""

    def __init__(self, args: Namespace) -> None:
        self.name, self._spool, self.digest = file_name(args.samples), Spool(), 0
        self.lines: list[int] = []
        """Those that have outputs, in order."""
        pieces = stream_text(args.samples, args.encoding)
        start = [next(pieces)]
        while not bare(start[-1]):
            start.append(next(pieces))
        read = self._read_records if _MARK in start[-1] else self._read_plain
        read(args, chain(start, pieces))
        if not self.lines:
            raise InputError(f"{self.name} holds no outputs")
        self.lines.sort()

    def record(self, line: int) -> tuple[Record, Record]:
        """The outputs of a line, and the user's own fields."""
        drawn, carried = self._spool.get(line)
        return drawn, carried

    def _add(self, drawn: Record, carried: Record) -> None:
        self._spool[drawn["line"]] = drawn, carried
        self.lines.append(drawn["line"])
        self.digest ^= int(digest([drawn["line"], drawn["input"], drawn["samples"], carried]), 16)

    def _read_records(self, args: Namespace, pieces: Iterable[str]) -> None:
        if args.field is not None or args.source is not None:
            raise InputError(f"{self.name} holds the records of `sample`: leave out --field and --source")
        field, run = None if args.references else args.reference_field, Run(self.name)
        found: dict[int, list[str]] = {}
        for origin, record in run.read(pieces):
            ours = {"format_version", "line", "input", *_ORIGIN, *OUTPUT_FIELDS}
            if "metrics" in record["settings"]:
                ours.update(SCORE_FIELDS, record["settings"]["metrics"])
            carried = {name: value for name, value in record.items() if name not in ours}
            self._add({name: record[name] for name in ours & record.keys()}, carried)
            if field is not None:
                name = f"input_{field}" if field.partition(".")[0] in ours else field
                found[record["line"]] = references_in(carried, name, origin)
            settings = {name: value for name, value in record["settings"].items() if name not in _OF_SCORING}
            self.origin = {name: record.get(name) for name in _ORIGIN} | {"settings": settings}
        if args.references:
            files = read_aligned(args.references, args.encoding)
            self.references = parse_references(files, args.references, args.reference_field)
        else:
            self.references = [found.get(line, []) for line in range(1, run.count + 1)]
            if run.shortfall:
                note(f"{run.shortfall}: is the run finished?")
        if args.references or field is not None:
            self._check_references()

    def _check_references(self) -> None:
        referenced = {line for line, group in enumerate(self.references, 1) if group}
        if unmatched := referenced.symmetric_difference(self.lines):
            line = min(unmatched)
            fault = (
                "has a reference, but no outputs in"
                if line in referenced
                else "has no reference, but outputs in"
            )
            raise InputError(
                f"line {line} {fault} {self.name}: are the two sides aligned, and is the run finished?"
            )

    def _read_plain(self, args: Namespace, pieces: Iterable[str]) -> None:
        """Each output is a sample that holds all of its system's probability. A blank one is scored too."""
        paths, sources = args.references or [], [args.source] if args.source else []
        others = [whole_lines(stream_text(path, args.encoding), path) for path in (*paths, *sources)]
        own, *files = aligned([whole_lines(pieces, args.samples), *others], [args.samples, *paths, *sources])
        if any(_MARK in text for text in own):
            raise InputError(f"{self.name} must hold one record of `sample` on each line, and nothing else")
        outputs = parse_inputs(own, args.samples, args.field)
        inputs = [each.content for each in parse_inputs(files.pop(), args.source, None)] if sources else None
        if args.reference_field is not None and not paths:
            paths, files = [args.samples], [own]
        self.references = parse_references(files, paths, args.reference_field) or [[]] * len(own)
        self.origin = {"model": None, "model_revision": None, "settings": {"k": 1}, "versions": {}}
        for line, ((text, carried, _), group) in enumerate(zip(outputs, self.references, strict=True), 1):
            if not isinstance(text, str):
                raise InputError(f"line {line} of {self.name} holds messages, and an output is a text")
            if text or group or (inputs and inputs[line - 1]):
                drawn = {
                    "line": line,
                    "input": inputs and inputs[line - 1],
                    "samples": [_CERTAIN | {"text": text}],
                }
                self._add(
                    drawn | {"threshold": None, "log_unsampled_mass": None, "settings": {"k": 1}}, carried
                )
        if paths:
            self._check_references()
