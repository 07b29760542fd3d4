"""Translate each sentence with every method at every setting."""

from collections.abc import Sequence
from functools import partial

from sbs_decode.experiments.config import Config, Diversity
from sbs_decode.experiments.data import Sentence, spread
from sbs_decode.experiments.decoders import Decoder, decode_together
from sbs_decode.experiments.experiment import Task
from sbs_decode.experiments.store import Result
from sbs_decode.experiments.translator import Translator, share_texts
from sbs_decode.jobs.memory import Halving, inputs_that_fit
from sbs_decode.jobs.model import Prompt, batches, line_seed

_SMALLEST_BATCH = 2


def choose(sentences: Sequence[Sentence], config: Config) -> list[Sentence]:
    return spread(sentences, config.diversity.sentences)


def grid(settings: Diversity) -> list[Decoder]:
    """Only beam search needs a run for each k. With the other methods, the first k rows are that run."""
    widest = max(settings.sizes)
    return [
        *(Decoder("beam", k, temperature) for temperature in settings.temperatures for k in settings.sizes),
        *(Decoder("sampling", widest, temperature) for temperature in settings.temperatures),
        *(Decoder("stochastic_beam", widest, temperature) for temperature in settings.temperatures),
        *(Decoder("diverse_beam", widest, penalty=penalty) for penalty in settings.penalties),
    ]


def tasks(sentences: Sequence[Sentence], translator: Translator, config: Config) -> list[Task]:
    by_line = {sentence.line: sentence for sentence in sentences}
    decoders = grid(config.diversity)
    width = max(config.diversity.sizes)

    @Halving
    def translate(batch: Sequence[Prompt]) -> list[Result]:
        seeds = [line_seed(config.seed, prompt.line) for prompt in batch]
        samples = translator.search(
            batch,
            lambda engine, keys, k: decode_together(engine, decoders, seeds),
            k=width,
            repeats=len(decoders),
            seed=seeds,
        )
        described, results = iter(translator.describe(samples)), []
        for prompt in batch:
            searches = [decoder._asdict() | next(described) for decoder in decoders]
            texts = share_texts(searches)
            results.append(
                {"id": str(prompt.line), **by_line[prompt.line]._asdict()}
                | {"length_limit": translator.length_limit(prompt), "texts": texts, "searches": searches}
            )
        return results

    prompts = sorted(translator.encode(sentences), key=lambda prompt: len(prompt.ids))
    tokens = len(prompts[-1].ids) + translator.length_limit(prompts[-1])
    fitting = inputs_that_fit(
        translator.text_model.model, translator.free_bytes, len(decoders) * width, tokens
    )
    size = config.diversity.batch_size or max(_SMALLEST_BATCH, fitting)
    if translator.text_model.model.generation_config.min_length:  # it would count the prompts' padding
        size = 1
    found = [
        Task(
            [str(each.line) for each in batch],
            sum(len(each.ids) for each in batch),
            partial(translate, batch),
        )
        for batch in batches(prompts, width, size)
    ]
    # With the longest first, a lack of memory shows at once, and the tasks of a round are alike.
    return sorted(found, key=lambda task: -task.work)
