"""Search each sentence many times with every method, at every temperature."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.metrics import reference_groups, sentence_scores
from sbs_decode.estimators.score_controls import score_corrections
from sbs_decode.estimators.weights import Weighting
from sbs_decode.experiments.config import Config, Estimation
from sbs_decode.experiments.data import Sentence, spread
from sbs_decode.experiments.decoders import Decoder
from sbs_decode.experiments.experiment import Task
from sbs_decode.experiments.store import Result
from sbs_decode.experiments.translator import Translator, share_texts
from sbs_decode.jobs.model import Prompt
from sbs_decode.jobs.parallel import choose_tokenizer
from sbs_decode.samples import Samples
from sbs_decode.search.beam import beam_search
from sbs_decode.search.engine import Engine
from sbs_decode.strategies import Strategy, find_strategy
from sbs_decode.strategies.watching import watching

# It bounds the memory of one search. It also decides the seeds, so it is not a setting.
_SEQUENCES_PER_BLOCK = 6250
# Corrections score their rows while decoding, so only heads up to this size get one.
_MOST_CORRECTED = 50


class Series(NamedTuple):
    """Independent repetitions of one search."""

    method: str
    k: int
    repetitions: int


def choose(sentences: Sequence[Sentence], config: Config) -> list[Sentence]:
    """Sentences at even steps through those of the wanted length."""
    fewest, most = config.estimation.min_words, config.estimation.max_words
    fitting = [sentence for sentence in sentences if fewest <= len(sentence.source.split()) <= most]
    if len(fitting) < config.estimation.sentences:
        raise InputError(
            f"{len(fitting)} of the {len(sentences)} sentences have {fewest} to {most} words, and "
            f"estimation.sentences is {config.estimation.sentences}: widen min_words and max_words"
        )
    return spread(fitting, config.estimation.sentences)


def grid(settings: Estimation) -> Iterator[Series]:
    """Sampling and stochastic beam search are nested, so their largest size serves all the others."""
    yield Series("reference", settings.reference_size, settings.reference_repetitions)
    yield Series("stochastic_beam", max(settings.sizes), settings.repetitions)
    yield Series("sampling", max(settings.sizes), settings.repetitions)
    yield from (Series("beam", k, 1) for k in settings.sizes)
    for name, sizes in settings.other_strategies.items():
        yield from (Series(name, k, settings.repetitions) for k in sizes)


def tasks(sentences: Sequence[Sentence], translator: Translator, config: Config) -> list[Task]:
    by_line = {sentence.line: sentence for sentence in sentences}
    references = {line: [sentence.reference] for line, sentence in by_line.items()}
    tokenize = choose_tokenizer(references, config.data.stated_languages[1])

    def repeat(prompt: Prompt, temperature: float, series: Series, ids: list[str]) -> list[Result]:
        seeds = [random.Random(f"{config.seed}/{ids[0]}").getrandbits(63)]
        strategy, reference = _strategy(series.method, seeds), by_line[prompt.line].reference
        if series.method == "stochastic_beam":
            strategy = watching(strategy, [reference], translator.text_model.tokenizer)
        samples = translator.search(
            [prompt], strategy, k=series.k, repeats=len(ids), temperature=temperature, seed=seeds
        )
        common = by_line[prompt.line]._asdict() | {"length_limit": translator.length_limit(prompt)}
        common |= {"temperature": temperature, "method": series.method, "k": series.k}
        results, searches = [], translator.describe(samples)
        corrections = _bleu_corrections(samples, searches, reference, tokenize, config.estimation.sizes)
        for place, rows in enumerate(searches):
            texts = share_texts([rows])
            fields = _weighting_fields(samples, place) | corrections[place]
            results.append({"id": ids[place], **common, "texts": texts, **rows, **fields})
        return results

    cases = product(grid(config.estimation), config.estimation.temperatures, translator.encode(sentences))
    return [
        Task(ids, len(ids) * series.k, partial(repeat, prompt, temperature, series, ids))
        for series, temperature, prompt in cases
        for ids in _blocks(f"{prompt.line}/{temperature}", series)
    ]


def _blocks(case: str, series: Series) -> list[list[str]]:
    """The ids of the repetitions, in groups that share a seed and their forward passes."""
    ids = [f"{case}/{series.method}/{series.k}/{repetition}" for repetition in range(series.repetitions)]
    size = max(1, _SEQUENCES_PER_BLOCK // series.k)
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _strategy(method: str, seeds: list[int]) -> Strategy:
    def baseline(engine: Engine, noise_keys: Tensor, k: int) -> Samples:
        policy = Decoder(method, k).policy(seeds, repeats=noise_keys.shape[1])
        return Samples.from_tree(beam_search(engine, noise_keys, k, policy))

    if method in ("beam", "sampling"):
        return baseline
    return find_strategy("stochastic_beam" if method == "reference" else method)


def _bleu_corrections(
    samples: Samples, searches: list[dict[str, Any]], reference: str, tokenize: str, sizes: Sequence[int]
) -> list[dict[str, Any]]:
    """What the control variate takes off each head's estimate. The probabilities behind it are not stored."""
    if samples.reference_probs is None or not (sizes := [size for size in sizes if size <= _MOST_CORRECTED]):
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
