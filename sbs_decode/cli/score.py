"""`sbs-decode score`: metrics for outputs that were saved."""

from argparse import Namespace
from itertools import islice

from sbs_decode.cli.outputs import JSON_LINES, open_output
from sbs_decode.cli.records import with_carried_fields
from sbs_decode.cli.saved import Saved
from sbs_decode.cli.scoring import Scorer
from sbs_decode.cli.signals import uninterrupted
from sbs_decode.jobs.identity import digest, versions
from sbs_decode.jobs.journal import FORMAT_VERSION
from sbs_decode.jobs.progress import progress_bar
from sbs_decode.samples import Samples
from sbs_decode.samples.lines import from_records, run_of

_OUTPUTS_PER_BATCH = 256


def run(args: Namespace) -> None:
    saved = Saved(args)
    k = saved.origin["settings"]["k"]
    scorer = Scorer(args, saved.references, k, ["bleu", "chrf"])
    settings = {
        name: value
        for name, value in (saved.origin["settings"] | scorer.settings).items()
        if value is not None
    }
    origin = saved.origin | {
        "inputs_digest": digest([saved.digest, saved.references]),
        "settings": settings,
        "versions": saved.origin["versions"] | versions(),
    }
    blanks = dict.fromkeys(set(range(1, len(saved.references) + 1)).difference(saved.lines))
    with open_output(args.output, scorer.format or JSON_LINES) as output:
        for earlier in output.begin(run_of(origin), blanks, scorer.signatures):
            scorer.table.add(earlier)
        done = set(scorer.table.lines)
        pending = (line for line in saved.lines if line not in done)
        with progress_bar("Scoring", len(saved.lines), len(done)) as advance:
            while lines := [*islice(pending, args.batch_size or max(1, _OUTPUTS_PER_BATCH // k))]:
                drawn, carried = zip(*map(saved.record, lines), strict=True)
                samples, sources = from_records(Samples, drawn, saved.name), [each["input"] for each in drawn]
                texts = [[*(each["text"] for each in record["samples"]), *[""] * k][:k] for record in drawn]
                described = zip(
                    lines, sources, scorer.describe(samples, texts, lines, sources), carried, strict=True
                )
                records = [
                    with_carried_fields(
                        {"format_version": FORMAT_VERSION, "line": line, "input": source} | fields | origin,
                        own,
                    )
                    for line, source, fields, own in described
                ]
                with uninterrupted():
                    output.add(records)
                for record in records:
                    scorer.table.add(record)
                advance(len(records))
        output.finish(scorer.summary(settings) | origin)
