"""Whether weighted distinct samples give better translations than ordinary samples or beam search.

python scripts/measure_translations.py newstest2014.en-fr.en newstest2014.en-fr.fr
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
from measuring import T5, print_table
from sacrebleu import BLEU, CHRF

from sbs_decode import Samples, minimum_bayes_risk
from sbs_decode.estimators.pairwise import pairwise_chrf
from sbs_decode.experiments.data import spread
from sbs_decode.jobs.files import read_aligned
from sbs_decode.jobs.model import Prompt, TextModel, batches
from sbs_decode.strategies.baselines import likeliest_prefixes
from sbs_decode.text.strings import composed

SIZES, TEMPERATURE, RESAMPLES = (8, 32), 0.5, 1000


def draw(model: TextModel, batch: Sequence[Prompt], k: int, **settings) -> tuple[Samples, list[list[str]]]:
    samples = model.sample(batch, k, 0, 2 * max(len(prompt.ids) for prompt in batch) + 10, **settings)
    return samples, samples.texts(model.tokenizer)


def from_distinct(model: TextModel, batch: Sequence[Prompt], k: int) -> list[str]:
    return [each.text for each in minimum_bayes_risk(*draw(model, batch, k, temperature=TEMPERATURE))]


def from_ordinary(model: TextModel, batch: Sequence[Prompt], k: int) -> list[str]:
    """Equal prefixes share their forward passes here too."""
    _, texts = draw(model, batch, 1, repeats=k, temperature=TEMPERATURE)
    chosen = []
    for start in range(0, len(texts), k):
        counts = Counter(text for [text] in texts[start : start + k])
        utilities = pairwise_chrf([*counts]) @ torch.tensor([*counts.values()]).double()
        chosen.append([*counts][utilities.argmax()])
    return chosen


def from_beam(model: TextModel, batch: Sequence[Prompt], k: int) -> list[str]:
    """The finished beam's best log-probability per token."""

    def beam_search(engine, keys, k):
        return Samples.from_tree(beam_search(engine, keys, k, likeliest_prefixes))

    samples, texts = draw(model, batch, k, strategy=beam_search)
    best = (samples.log_probs / samples.lengths).argmax(1)
    return [row[place] for row, place in zip(texts, best.tolist(), strict=True)]


METHODS = {"MBR, distinct": from_distinct, "MBR, ordinary": from_ordinary, "Beam search": from_beam}


def corpus_scores(metric, texts: list[str], references: list[str], picks: np.ndarray) -> np.ndarray:
    """The score of each row of sentence indices."""
    counts = np.array(metric._extract_corpus_statistics([*map(composed, texts)], [references]))
    return np.array([metric._compute_score_from_stats(counts[each].sum(0).tolist()).score for each in picks])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("reference")
    parser.add_argument("--prefix", default="translate English to French: ")
    parser.add_argument("--sentences", type=int, default=200)
    args = parser.parse_args()
    sources, references = read_aligned([args.source, args.reference])
    lines, model = (
        spread(range(1, len(sources) + 1), args.sentences),
        TextModel.load(T5, dtype=torch.bfloat16),
    )
    prompts = model.encode([sources[line - 1] for line in lines], args.prefix, lines=lines)

    texts, seconds = defaultdict(dict), Counter()
    for k in SIZES:
        for batch, (name, method) in product(batches(prompts, k), METHODS.items()):
            start = time.process_time()
            texts[k, name].update(
                zip((prompt.line for prompt in batch), method(model, batch, k), strict=True)
            )
            seconds[k, name] += time.process_time() - start

    resampled = np.random.default_rng(0).integers(len(lines), size=(RESAMPLES, len(lines)))
    picks = np.concatenate([np.arange(len(lines))[None], resampled])
    score = partial(corpus_scores, references=[composed(references[line - 1]) for line in lines], picks=picks)
    rows = {(k, name): [k, name] for k, name in texts}
    for metric in (BLEU(), CHRF()):
        scores = {case: score(metric, [found[line] for line in lines]) for case, found in texts.items()}
        for (k, name), own in scores.items():
            lead = scores[k, "MBR, distinct"] - own
            low, high = np.quantile(lead[1:], [0.025, 0.975])
            rows[k, name] += [
                f"{own[0]:.1f}",
                f"{lead[0]:+.1f} ({low:+.1f} to {high:+.1f})" if lead.any() else "",
            ]
    header = ["k", "Method", "BLEU", "Lead of distinct", "chrF", "Lead of distinct", "Seconds"]
    print_table(header, [[*row, f"{seconds[case]:.0f}"] for case, row in rows.items()])


if __name__ == "__main__":
    main()
