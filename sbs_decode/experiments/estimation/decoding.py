"""Search each sentence many times with every method, at every temperature."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from sbs_decode.errors import InputError
from sbs_decode.estimators.metrics import reference_groups, sentence_scores
from sbs_decode.estimators.score_controls import score_corrections
from sbs_decode.estimators.weights import Weighting
from sbs_decode.experiments.config import Config, Estimation
from sbs_decode.experiments.data import Sentence, spread
from sbs_decode.experiments.decoders import Decoder, decode_together
from sbs_decode.experiments.experiment import Task
from sbs_decode.experiments.store import Result
from sbs_decode.experiments.translator import Translator, ordinary_sample, share_texts
from sbs_decode.jobs.model import Prompt
from sbs_decode.jobs.parallel import choose_tokenizer
from sbs_decode.samples import Samples
from sbs_decode.strategies import find_strategy

# It bounds the memory of one search. It also decides the seeds, so it is not a setting.
_SEQUENCES_PER_BLOCK = 6250


class Search(NamedTuple):
    method: str
    k: int
    repetition: int = 0


def choose(sentences: Sequence[Sentence], config: Config) -> list[Sentence]:
    """The lines asked for, or else sentences at even steps through those of the wanted length."""
    if lines := config.estimation.lines:
        if missing := set(lines) - {sentence.line for sentence in sentences}:
            raise InputError(f"estimation.lines: the data has no sentence on line {min(missing)}")
        return [sentence for sentence in sentences if sentence.line in lines]
    fewest, most = config.estimation.min_words, config.estimation.max_words
    fitting = [sentence for sentence in sentences if fewest <= len(sentence.source.split()) <= most]
    if len(fitting) < config.estimation.sentences:
        raise InputError(
            f"{len(fitting)} of the {len(sentences)} sentences have {fewest} to {most} words, and "
            f"estimation.sentences is {config.estimation.sentences}: widen min_words and max_words"
        )
    return spread(fitting, config.estimation.sentences)


def blocks(settings: Estimation) -> Iterator[list[Search]]:
    """Searches that share a seed and their passes. The widest stochastic beam holds all narrower ones."""
    for method, k, count in [
        ("reference", settings.reference_size, settings.reference_repetitions),
        ("stochastic_beam", max(settings.sizes), settings.repetitions),
        *(
            (name, k, settings.repetitions)
            for name, sizes in settings.other_strategies.items()
            for k in sizes
        ),
    ]:
        searches, size = [Search(method, k, each) for each in range(count)], max(1, _SEQUENCES_PER_BLOCK // k)
        yield from (searches[start : start + size] for start in range(0, count, size))
    yield [Search("beam", k) for k in settings.sizes]


def tasks(translator: Translator, config: Config, free_bytes: int) -> list[Task]:
    references = {line: [sentence.reference] for line, sentence in translator.sentences.items()}
    tokenize = choose_tokenizer(references, config.data.stated_languages[1])

    def repeat(prompt: Prompt, temperature: float, block: list[Search], ids: list[str]) -> list[Result]:
        (method, k, _), reference = block[-1], references[prompt.line][0]
        seed = random.Random(f"{config.seed}/{ids[0]}").getrandbits(63)
        settings: dict[str, Any] = {"k": k, "repeats": len(block), "seed": [seed]}
        if method == "beam":
            strategy: Any = partial(decode_together, [Decoder(each.k, method, temperature) for each in block])
        else:
            strategy = find_strategy("stochastic_beam" if method == "reference" else method)
            settings["temperature"] = temperature
        if method == "stochastic_beam":
            settings["references"] = [reference]
        samples = translator.search([prompt], strategy, **settings)
        described = translator.describe(samples)
        corrections = _bleu_corrections(samples, described, reference, tokenize, config.estimation.sizes)
        found = [rows | _weighting_fields(samples, i) | corrections[i] for i, rows in enumerate(described)]
        if method == "stochastic_beam":
            found += map(ordinary_sample, described, [k] * len(block), ids[len(block) :])
        common = translator.sentence_fields(prompt) | {"temperature": temperature}
        return [
            {"id": id, **common, "method": each.method, "k": each.k, "texts": share_texts([rows]), **rows}
            for id, each, rows in zip(ids, _with_sampling(block), found, strict=True)
        ]

    def task(block: list[Search], temperature: float, prompt: Prompt) -> Task:
        ids = ["/".join(map(str, (prompt.line, temperature, *each))) for each in _with_sampling(block)]
        return Task(ids, sum(each.k for each in block), partial(repeat, prompt, temperature, block, ids))

    cases = product(blocks(config.estimation), config.estimation.temperatures, translator.prompts)
    return [task(*case) for case in cases]


def _with_sampling(block: list[Search]) -> list[Search]:
    """Ordinary sampling is read off each stochastic beam."""
    return block + [each._replace(method="sampling") for each in block if each.method == "stochastic_beam"]


def _bleu_corrections(
    samples: Samples, searches: list[dict[str, Any]], reference: str, tokenize: str, sizes: Sequence[int]
) -> list[dict[str, Any]]:
    """What the control variate takes off each head's estimate. The probabilities behind it are not stored."""
    if samples.reference_probs is None:
        return [{}] * len(searches)
    texts = [(rows["outputs"] + [""] * max(sizes))[: max(sizes)] for rows in searches]
    groups = reference_groups([reference] * len(texts), len(texts))
    scores, columns = sentence_scores(texts, groups, tokenize=tokenize), []
    for size in sizes:
        weighting = Weighting(samples.head(size))
        head = scores._replace(values=scores.values[:, :size], matches=scores.matches[:, :size])
        columns.append(score_corrections(weighting, groups, head)[0].tolist())
    return [
        {"bleu_corrections": dict(zip(map(str, sizes), row, strict=True))}
        for row in zip(*columns, strict=True)
    ]


def _weighting_fields(samples: Samples, place: int) -> dict[str, Any]:
    """What the estimators need beyond the log-probabilities. JSON has no -inf, so null stands for it."""
    fields: dict[str, Any] = {}
    for name in ("gumbels", "log_weights"):
        if name in samples:
            fields[name] = samples[name][place, samples.valid[place]].tolist()
    for name in ("threshold", "log_unsampled_mass"):
        if name in samples:
            fields[name] = value if (value := samples[name][place].item()) > -math.inf else None
    return fields
