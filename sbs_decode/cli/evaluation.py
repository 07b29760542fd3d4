"""`sbs-decode evaluate`: `sample` followed by `score`, batch by batch."""

from argparse import Namespace

from sbs_decode.cli import choosing, pipeline
from sbs_decode.cli.job import Job
from sbs_decode.cli.records import Record
from sbs_decode.cli.scoring import Scorer
from sbs_decode.errors import InputError
from sbs_decode.jobs.files import file_name, read_aligned
from sbs_decode.jobs.inputs import parse_inputs, parse_references
from sbs_decode.jobs.parallel import check_aligned
from sbs_decode.samples import Samples
from sbs_decode.samples.lines import to_records


def run(args: Namespace) -> None:
    pipeline.run(args, Evaluation)


class Evaluation(Job):
    label = "Evaluating"

    def __init__(self, args: Namespace) -> None:
        paths = args.references or []
        sources, *files = read_aligned([args.source, *paths], args.encoding)
        self.inputs = parse_inputs(sources, args.source, args.field)
        self._arguments, self._keeps_outputs = choosing.arguments(args, self.inputs), args.keep_outputs
        if args.reference_field is not None and not paths:
            paths, files = [args.source], [sources]
        self.references = parse_references(files, paths, args.reference_field) or [[]] * len(sources)
        if paths:
            check_aligned([each.content for each in self.inputs], self.references, file_name(args.source))
        if args.pass_at and self._arguments["conditional"]:
            raise InputError(
                "--pass-at would be biased under a condition: add --no-conditional to mask instead"
            )
        is_plain = not self._arguments["conditional"]
        self._scorer = Scorer(args, self.references, args.k, ["bleu", "chrf"] + ["entropy"] * is_plain)
        self.format, self.signatures = self._scorer.format, self._scorer.signatures
        # They need each step's distribution, and every sequence that was drawn.
        can_control = args.server is None and is_plain and args.distinct == "tokens"
        has_controls = (
            args.control_variates and can_control and not {"bleu", "chrf"}.isdisjoint(self._scorer.names)
        )
        self.settings = choosing.settings(args, self._arguments) | self._scorer.settings
        self.settings |= {"control_variates": has_controls, "keep_outputs": args.keep_outputs or None}

    def arguments_for(self, lines: list[int]) -> Record:
        references = [self.references[line - 1] for line in lines]
        arguments = choosing.for_lines(self._arguments, lines)
        return arguments | ({"references": references} if self.settings["control_variates"] else {})

    def describe(self, samples: Samples, texts: list[list[str]], lines: list[int]) -> list[Record]:
        records = self._scorer.describe(
            samples, texts, lines, [self.inputs[line - 1].content for line in lines]
        )
        if not self._keeps_outputs:
            return records
        return [scores | outputs for scores, outputs in zip(records, to_records(samples, texts), strict=True)]

    def collect(self, record: Record) -> None:
        self._scorer.table.add(record)

    def summary(self, settings: Record) -> Record:
        return self._scorer.summary(settings)
