"""`sbs-decode evaluate`: a model's expected BLEU, chrF and entropy on a test set."""

from argparse import Namespace
from statistics import fmean

from sbs_decode.cli import estimates, options, pipeline
from sbs_decode.cli.formats import Format
from sbs_decode.cli.job import Job
from sbs_decode.cli.records import METRICS, Record
from sbs_decode.cli.tables import ESTIMATES_HEADER, estimates_row
from sbs_decode.errors import InputError
from sbs_decode.estimators.metrics import expected_score, sentence_scores
from sbs_decode.jobs.files import file_name, read_aligned
from sbs_decode.jobs.identity import digest
from sbs_decode.jobs.inputs import parse_inputs
from sbs_decode.jobs.parallel import choose_tokenizer, references_by_line
from sbs_decode.samples import Samples

_MASSES = ("covered_mass", "truncated_mass")


def run(args: Namespace) -> None:
    pipeline.run(args, Evaluation)


class Evaluation(Job):
    label = "Evaluating"

    def __init__(self, args: Namespace) -> None:
        sources, *files = read_aligned([args.source, *args.references], args.encoding)
        self.inputs = parse_inputs(sources, args.source, args.field)
        references = [
            _references(*each, args.reference_field) for each in zip(files, args.references, strict=True)
        ]
        contents = [each.content for each in self.inputs]
        self.references = references_by_line(contents, references, file_name(args.source))
        tokenize = choose_tokenizer(dict(enumerate(self.references, 1)), args.target_lang, args.tokenize)
        has_controls = args.control_variates and args.server is None  # they need each step's distribution
        self.settings = {"level": args.level, "tokenize": tokenize, "control_variates": has_controls}
        self.format = (
            Format(estimates_row, ESTIMATES_HEADER) if options.output_format(args) == "table" else None
        )
        self._options: dict[str, Record] = {"bleu": {"tokenize": tokenize}, "chrf": {}}
        self._collected: dict[int, Record] = {}

    def arguments_for(self, lines: list[int]) -> Record:
        references = [self.references[line - 1] for line in lines]
        return {"references": references} if self.settings["control_variates"] else {}

    def describe(self, samples: Samples, texts: list[list[str]], lines: list[int]) -> list[Record]:
        level, references = self.settings["level"], [self.references[line - 1] for line in lines]
        found = {
            name: expected_score(samples, texts, references, name, level=level, **options)
            for name, options in self._options.items()
        } | {"entropy": samples.entropy(level=level)}
        return [
            {"kind": "sentence"}
            | {name: estimates.figures(found[name], row) for name in METRICS}
            | {name: float(getattr(found["entropy"], name)[row]) for name in _MASSES}
            | {"state": {name: estimates.state(found[name], row) for name in METRICS}}
            for row in range(len(lines))
        ]

    def collect(self, record: Record) -> None:
        self._collected[record["line"]] = {name: record[name] for name in ("state", *_MASSES)}

    def summary(self) -> Record:
        # In line order, so that the sums round alike however the run was split.
        records = [self._collected[line] for line in sorted(self._collected)]
        level = self.settings["level"]
        means = {name: estimates.mean([each["state"][name] for each in records], level) for name in METRICS}
        # A signature depends on the references only through their number.
        groups = list({len(group): group for group in self.references if group}.values())
        signatures = {
            name: sentence_scores([[""]] * len(groups), groups, name, **options).signature
            for name, options in self._options.items()
        }
        return (
            {"kind": "mean", "sentences": len(records)}
            | {name: estimates.figures(means[name], ()) for name in METRICS}
            | {name: fmean(each[name] for each in records) for name in _MASSES}
            | {"level": level, "signatures": signatures, "references_digest": digest(self.references)}
        )


def _references(lines: list[str], path: str, field: str | None) -> list[str]:
    texts = []
    for number, (content, *_) in enumerate(parse_inputs(lines, path, field, "reference_field"), 1):
        if not isinstance(content, str):
            raise InputError(f"line {number} of {file_name(path)} holds messages, and a reference is a text")
        texts.append(content)
    return texts
