"""The metrics of `score` and `evaluate`: from a batch of samples to records, and from those to the means."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from sbs_decode.cli import estimates, options
from sbs_decode.cli.formats import Format
from sbs_decode.cli.functions import Function, Triple
from sbs_decode.cli.records import CORPUS, MASSES, Record
from sbs_decode.cli.tables import ScoresTable
from sbs_decode.errors import InputError
from sbs_decode.estimators.intervals import Estimate
from sbs_decode.estimators.metrics import expected_score, sentence_scores
from sbs_decode.jobs.identity import digest
from sbs_decode.jobs.parallel import choose_tokenizer
from sbs_decode.samples import Samples
from sbs_decode.text.answers import check_references, is_exact_match

_SENTENCE = ("bleu", "chrf", "ter")
_SHORT_FILE = 20  # lines


class Scorer:
    """Its constructor checks the options, and loads the user's functions."""

    def __init__(self, args: Namespace, references: list[list[str]], k: int, defaults: list[str]) -> None:
        """`references` has those of each line, which are none if it is blank or if no metric needs them."""
        self._references, self._level, self._pattern = references, args.level, args.extract
        self._sizes = {f"pass@{n}": n for n in args.pass_at or ()}
        self._metrics = [
            *dict.fromkeys(args.metric or (["exact"] if args.extract or args.pass_at else defaults))
        ]
        self._judge = next((name for name in self._metrics if name == "exact" or ":" in name), None)
        self._check(k)
        if args.extract:
            check_references(references, args.extract)
        has_bleu = not {"bleu", "corpus-bleu"}.isdisjoint(self._metrics)
        tokenize = (
            choose_tokenizer(dict(enumerate(references, 1)), args.target_lang, args.tokenize)
            if has_bleu
            else None
        )
        self.names = [*self._metrics, *self._sizes]
        self.settings = {"level": args.level, "tokenize": tokenize, "metrics": self.names}
        self.settings["extract"] = args.extract and args.extract.pattern
        self._has_several = any(len(group) > 1 for group in references)
        self._functions = {name: Function(name) for name in self._metrics if ":" in name}
        self._corpora = {
            name: estimates.corpus_metric(name, self.settings) for name in CORPUS if name in self.names
        }
        self.signatures = {name: text for name in self.names if (text := self._signature(name))}
        self.table = estimates.Table(self.names)
        self.format = None
        if options.output_format(args) == "table":
            table = ScoresTable(
                self.names, len(references) <= _SHORT_FILE if args.lines is None else args.lines
            )
            self.format = Format(table.render, held_back=table.take_rows)

    def describe(
        self, samples: Samples, texts: list[list[str]], lines: list[int], sources: Sequence[Any]
    ) -> list[Record]:
        """For each input of a batch, the fields of its record."""
        groups, sizes = [self._references[line - 1] for line in lines], samples.valid.sum(1).tolist()
        outputs = [row[:size] for row, size in zip(texts, sizes, strict=True)]
        place = f"line {lines[0]}" if len(lines) == 1 else f"the batch of lines {min(lines)} to {max(lines)}"
        found: dict[str, Estimate] = {}
        fields: dict[str, list[tuple[Record, Record]]] = {}
        for name in self._metrics:
            if name in CORPUS:
                rows = zip(outputs, samples.weights().cpu(), groups, strict=True)
                fields[name] = [estimates.of_counts(self._corpora[name], *row) for row in rows]
            elif name in _SENTENCE:
                found[name] = expected_score(
                    samples, texts, groups, name, level=self._level, **self._options(name)
                )
            elif name == "entropy":
                found[name] = samples.entropy(level=self._level)
            else:
                scores = iter(self._scores(name, outputs, groups, sources, place))
                values = [[is_valid and next(scores) for is_valid in row] for row in samples.valid.tolist()]
                bounds = self._functions[name].bounds if name in self._functions else None
                found[name] = samples.estimate(values, bounds=bounds, level=self._level)
                for field, n in self._sizes.items() if name == self._judge else ():
                    found[field] = samples.pass_at(values, n, level=self._level)
                    if n == 1:  # the same expectation, with less noise
                        found[field] = samples.estimate(values, bounds=(0, 1), level=self._level)
        fields |= {name: estimates.of_estimate(estimate) for name, estimate in found.items()}
        masses = next(iter(found.values()), None) or samples.estimate(samples.valid)
        return [
            {"kind": "sentence"}
            | {name: fields[name][row][0] for name in self.names}
            | {name: float(getattr(masses, name)[row]) for name in MASSES}
            | {"state": {name: fields[name][row][1] for name in self.names}}
            for row in range(len(lines))
        ]

    def summary(self, settings: Record) -> Record:
        """The fields of the last record, given the `settings` of the run."""
        means = {
            name: estimates.of_mean(self.table.estimate(name, self._level, settings)) for name in self.names
        }
        references = digest(self._references) if any(self._references) else None
        return (
            {"kind": "mean", "sentences": len(self.table.lines)}
            | means
            | {name: float(self.table.column(name).mean()) for name in MASSES}
            | {"level": self._level, "signatures": self.signatures, "references_digest": references}
        )

    def _check(self, k: int) -> None:
        needy = [name for name in self._metrics if name != "entropy" and ":" not in name]
        if needy and not any(self._references):
            raise InputError(f"the metric {needy[0]} needs references: give their file, or --reference-field")
        if self._pattern and "exact" not in self._metrics:
            raise InputError("--extract finds the answer for --metric exact, so add that")
        if self._sizes and self._judge is None:
            raise InputError("--pass-at needs a metric that says right or wrong: exact, or a function")
        if (n := max(self._sizes.values(), default=0)) > k:
            raise InputError(
                f"pass@{n} would be biased, since the sample has k={k}: draw it with -k {n} or more"
            )

    def _options(self, name: str) -> Record:
        return {"tokenize": self.settings["tokenize"]} if name == "bleu" else {}

    def _scores(
        self, name: str, outputs: list[list[str]], groups: list[list[str]], sources: Sequence[Any], place: str
    ) -> list[Any]:
        inputs = zip(outputs, groups, sources, strict=True)
        triples: list[Triple] = [(text, group, source) for row, group, source in inputs for text in row]
        if name == "exact":
            return [is_exact_match(text, group, self._pattern) for text, group, _ in triples]
        if not self._has_several:
            triples = [(text, next(iter(group), None), source) for text, group, source in triples]
        return self._functions[name](triples, place)

    def _signature(self, name: str) -> str | None:
        """What two runs must share for the metric to mean the same."""
        if name in self._sizes:
            return self._signature(str(self._judge)) if self._judge == "exact" else f"metric:{self._judge}"
        if name in self._functions:
            return self._functions[name].signature
        if name == "exact":
            return f"extract:{self.settings['extract'] or ''}"
        if (base := name.removeprefix("corpus-")) not in _SENTENCE:
            return None
        # sacrebleu's depends on the references only through their number.
        groups = list({len(group): group for group in self._references if group}.values())
        signature = sentence_scores([[""]] * len(groups), groups, base, **self._options(base)).signature
        return signature.replace("eff:yes", "eff:no") if name == "corpus-bleu" else signature
