"""Translate each sentence with every method at every setting."""

from collections.abc import Iterator, Sequence
from functools import partial

from sbs_decode.experiments.config import Config, Diversity
from sbs_decode.experiments.data import Sentence, spread
from sbs_decode.experiments.decoders import CUTS, Decoder, decode_together
from sbs_decode.experiments.experiment import Task
from sbs_decode.experiments.store import Result
from sbs_decode.experiments.translator import Translator, ordinary_sample, share_texts
from sbs_decode.jobs.memory import Halving, inputs_that_fit
from sbs_decode.jobs.model import Prompt, line_seed

_SMALLEST_BATCH = 2


def choose(sentences: Sequence[Sentence], config: Config) -> list[Sentence]:
    return spread(sentences, config.diversity.sentences)


def grid(settings: Diversity) -> list[Decoder]:
    """Only beam search needs a run for each k. With the other methods, the first k rows are that run."""
    widest = max(settings.sizes)
    return [
        *(Decoder(k, "beam", temperature) for temperature in settings.temperatures for k in settings.sizes),
        *(Decoder(widest, "stochastic_beam", temperature) for temperature in settings.temperatures),
        *(Decoder(widest, "diverse_beam", penalty=penalty) for penalty in settings.penalties),
        *(Decoder(widest, cut, cutoff=cutoff) for cut in CUTS for cutoff in getattr(settings, cut) or ()),
    ]


def tasks(translator: Translator, config: Config, free_bytes: int) -> list[Task]:
    decoders, width = grid(config.diversity), max(config.diversity.sizes)

    @Halving
    def translate(batch: Sequence[Prompt]) -> list[Result]:
        seeds = [line_seed(config.seed, prompt.line) for prompt in batch]
        strategy = partial(decode_together, decoders)
        samples = translator.search(batch, strategy, k=width, repeats=len(decoders), seed=seeds)
        described, results = iter(translator.describe(samples)), []
        for prompt, seed in zip(batch, seeds, strict=True):
            searches = [each for decoder in decoders for each in _searches(decoder, next(described), seed)]
            result = {"id": str(prompt.line), **translator.sentence_fields(prompt)}
            results.append(result | {"texts": share_texts(searches), "searches": searches})
        return results

    # With the longest first, a lack of memory shows at once, and the tasks of a round are alike.
    prompts = sorted(translator.prompts, key=lambda prompt: -len(prompt.ids))
    model, tokens = translator.text_model.model, len(prompts[0].ids) + translator.length_limit(prompts[0])
    fitting = inputs_that_fit(model, free_bytes, len(decoders) * width, tokens)
    size = config.diversity.batch_size or max(_SMALLEST_BATCH, fitting)
    if model.generation_config.min_length:  # it would count the prompts' padding
        size = 1
    return [
        Task(
            [str(each.line) for each in batch],
            sum(len(each.ids) for each in batch),
            partial(translate, batch),
        )
        for batch in (prompts[start : start + size] for start in range(0, len(prompts), size))
    ]


def _searches(decoder: Decoder, rows: Result, seed: int) -> Iterator[Result]:
    """Every kind of ordinary sampling is read off a stochastic beam, and so costs no pass of its own."""
    if decoder.method in CUTS:
        rows = ordinary_sample(rows, decoder.k, seed)
    yield decoder._asdict() | rows
    if decoder.method == "stochastic_beam":
        yield decoder._asdict() | {"method": "sampling"} | ordinary_sample(rows, decoder.k, seed)
