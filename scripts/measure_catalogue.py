"""Train a small recommender, and measure `Grammar.tokens` on it beside stock constrained decoding.

The folder holds items.txt, with the codes of item i on line i, and histories.txt, with one customer's items
on each line. Times are process CPU time on one thread, and the methods that are compared take turns.
"""

import argparse
import copy
import math
import statistics
import time
import tracemalloc
from collections import defaultdict
from functools import partial
from itertools import starmap
from pathlib import Path

import recommender
import torch
import torch.nn.functional as F
import transformers
from measuring import print_table
from recommender import EOS, PAD

from sbs_decode import Grammar, rescore, sample

CUSTOMERS = {50: 2048, 500: 256}
ROLLOUTS, GRADIENT_BATCHES = 16, 64


def timed(call, *arguments, **options):
    start = time.process_time()
    return call(*arguments, **options), time.process_time() - start


def with_error(values, digits=3):
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):.{digits}f} ± {error:.{digits}f}"


class Study:
    batch_size = 16

    def __init__(self, model, items, histories):
        self.model, self.length, self.grammar = model, items.shape[1], Grammar.tokens(items)
        order = torch.randperm(len(histories), generator=torch.Generator().manual_seed(0))
        self.ids, self.targets = (each[order] for each in recommender.examples(items, histories))
        self.items, children = {*map(tuple, items.tolist())}, defaultdict(set)
        for item in self.items:
            for depth, token in enumerate(item):
                children[item[:depth]].add(token)
        self.children = {prefix: sorted(tokens) for prefix, tokens in children.items()}

    def inputs(self, batch):
        ids = self.ids.split(self.batch_size)[batch]
        return {"input_ids": ids, "attention_mask": (ids != PAD).long()}

    def allowed(self, index, ids):
        """A beam that is wider than the trie holds fillers, which have left it."""
        return self.children.get(tuple(ids[1:].tolist()), [EOS])

    def ours(self, batch, k, **options):
        return sample(self.model, **self.inputs(batch), k=k, max_new_tokens=self.length, **options)

    def stock(self, batch, k, **options):
        options |= {"num_return_sequences": k, "max_new_tokens": self.length}
        sequences = self.model.generate(
            **self.inputs(batch), prefix_allowed_tokens_fn=self.allowed, **options
        )
        return sequences[:, 1:].view(self.batch_size, k, -1)


def million(study):
    items = recommender.as_tokens(torch.randint(recommender.CODES, (10**6, study.length)))
    tracemalloc.start()  # it sees the trie, whose tensors numpy allocates
    large, seconds = timed(Grammar.tokens, items)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"A million items: {seconds:.1f} s, {kept / 1e6:.0f} MB, {peak / 1e6:.0f} MB at the peak\n")

    constraints = {
        "Masked": {"grammar": study.grammar},
        "Masked, a million items": {"grammar": large},
        "Conditional": {"grammar": study.grammar, "conditional": True},
        "Masked by a function": {"prefix_allowed_tokens_fn": study.allowed},
    }

    def row(k):
        cases = [{}, *constraints.values()]
        times = [[timed(study.ours, batch, k, **each)[1] for each in cases] for batch in range(7)]
        free, *others = zip(*times, strict=True)
        ratios = [statistics.median(a / b for a, b in zip(each, free, strict=True)) for each in others]
        return (
            k,
            f"{1e3 * statistics.median(free) / study.batch_size:.1f}",
            *(f"{each:.2f}" for each in ratios),
        )

    print_table(["k", "No constraint, ms per customer", *constraints], map(row, (50, 200, 500, 1000)))


def decoders(study):
    def ours(**options):
        return lambda *case: study.ours(*case, grammar=study.grammar, **options).tokens

    methods = {
        "Masked": ours(),
        "Masked, temperature 0.3": ours(temperature=0.3),
        "Conditional": ours(conditional=True),
        "Stock beam search": lambda batch, k: study.stock(batch, k, num_beams=k),
        "Stock sampling": lambda *case: study.stock(*case, do_sample=True, top_k=0),
        "Stock sampling, temperature 0.3": partial(study.stock, do_sample=True, top_k=0, temperature=0.3),
    }

    def rows(k):
        seconds, sets = defaultdict(float), defaultdict(list)
        for batch in range(CUSTOMERS[k] // study.batch_size):
            for name, decode in methods.items():
                tokens, elapsed = timed(decode, batch, k)
                seconds[name] += elapsed
                sets[name] += [{*map(tuple, each)} & study.items for each in tokens.tolist()]
        for name, found in sets.items():
            hits = [tuple(item) in each for item, each in zip(study.targets.tolist(), found, strict=False)]
            speed = (
                f"{1e3 * seconds[name] / len(found):.1f}",
                f"{seconds['Stock beam search'] / seconds[name]:.1f}",
            )
            counts = f"{statistics.mean(map(len, found)):.0f}", len(set().union(*found))
            yield k, name, *speed, *counts, with_error(hits)

    header = ["k", "Method", "ms per customer", "Speed-up", "Distinct items", "Over all customers", "Recall"]
    print_table(header, (row for k in CUSTOMERS for row in rows(k)))


def tiger(study):
    """Time alone, at the size of the recommender TIGER, which takes long to train."""
    sizes = {"d_model": 128, "d_kv": 64, "d_ff": 1024, "num_layers": 4, "num_heads": 6}
    config = transformers.T5Config(
        vocab_size=study.model.config.vocab_size, decoder_start_token_id=PAD, **sizes
    )
    study = copy.copy(study)
    study.model = transformers.T5ForConditionalGeneration(config).eval()
    study.ids = study.targets[: 20 * 1000].view(1000, -1)  # 20 items each

    def row(k, customers):
        study.batch_size = customers
        ours, stock = partial(study.ours, k=k, grammar=study.grammar), partial(study.stock, k=k, num_beams=k)
        ours(0)
        times = [(timed(ours, batch)[1], timed(stock, batch)[1]) for batch in range(3)]
        ours, stock = (1e3 * statistics.median(each) / customers for each in zip(*times, strict=True))
        return k, customers, f"{ours:.0f}", f"{stock:.0f}", f"{stock / ours:.1f}"

    header = ["k", "Batch", "Masked, ms per customer", "Stock beam search", "Speed-up"]
    print_table(header, starmap(row, [(50, 16), (500, 4)]))  # the stock cache of the second takes 2 GB


def gradients(study):
    """The reward is the share of the held-out item's codes that a rollout writes before its first error."""
    model, grammar, shape = study.model, study.grammar, (study.batch_size, ROLLOUTS)

    def rewards(batch, tokens):
        return (tokens == study.targets.split(study.batch_size)[batch][:, None]).cumprod(-1).double().mean(-1)

    def left_out(rewards):
        return (rewards - rewards.mean(1, keepdim=True)) / (ROLLOUTS - 1)

    def distinct(batch, temperature):
        samples = study.ours(batch, ROLLOUTS, grammar=grammar, temperature=temperature)
        log_probs = rescore(model, samples, **study.inputs(batch), grammar=grammar)
        return samples.reinforce_coefficients(rewards(batch, samples.tokens)) * log_probs

    def repeated(batch, temperature):
        samples = study.ours(batch, 1, repeats=ROLLOUTS, grammar=grammar, temperature=temperature)
        log_probs = rescore(model, samples, **study.inputs(batch), grammar=grammar).view(shape)
        return left_out(rewards(batch, samples.tokens.view(*shape, -1))) * log_probs

    def stock(batch, temperature):
        tokens = study.stock(batch, ROLLOUTS, do_sample=True, top_k=0, temperature=temperature)
        inputs, labels = study.inputs(batch), tokens.flatten(0, 1)
        logits = model(
            encoder_outputs=(model.encoder(**inputs)[0].repeat_interleave(ROLLOUTS, 0),),
            attention_mask=inputs["attention_mask"].repeat_interleave(ROLLOUTS, 0),
            decoder_input_ids=F.pad(labels[:, :-1], (1, 0), value=PAD),
        ).logits
        mask = torch.full_like(logits, -math.inf)
        for row, item in enumerate(labels.tolist()):
            for depth in range(len(item)):
                mask[row, depth, study.children[tuple(item[:depth])]] = 0
        log_probs = (logits / temperature + mask).log_softmax(-1).gather(2, labels[..., None])
        return left_out(rewards(batch, tokens)) * log_probs.view_as(tokens).sum(-1)

    def gradient(terms, *case):
        parts = torch.autograd.grad(terms(*case).sum(1).mean(), [*model.parameters()])
        return torch.cat([each.flatten() for each in parts])

    methods = {"Stock sampling": stock, "With replacement": repeated, "Without replacement": distinct}

    def rows(temperature):
        """Half the squared distance between two gradients on one batch estimates their total variance."""
        seconds, variances = defaultdict(list), defaultdict(list)
        for batch in range(GRADIENT_BATCHES):
            for name, terms in methods.items():
                (first, elapsed), (second, _) = (timed(gradient, terms, batch, temperature) for _ in range(2))
                seconds[name].append(elapsed)
                variances[name].append(1e3 * (first - second).square().sum().item() / 2)
        for name in methods:
            mean = statistics.mean(seconds[name])
            slowness = mean / statistics.mean(seconds["Stock sampling"])
            scaled = [slowness * each for each in variances[name]]
            yield (
                temperature,
                name,
                f"{1e3 * mean:.0f}",
                with_error(variances[name], 1),
                with_error(scaled, 1),
            )

    header = ["Temperature", "Rollouts", "ms per gradient", "Variance, times 1,000", "At equal time"]
    print_table(header, (row for temperature in (1.0, 0.3) for row in rows(temperature)))


def main():
    parts = {each.__name__: each for each in (million, decoders, tiger, gradients)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path, help="a folder in which the trained model is kept")
    parser.add_argument("--steps", type=int, default=2000, help="of training")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()

    items, histories = recommender.read(args.folder)
    if args.model and args.model.exists():
        model = transformers.T5ForConditionalGeneration.from_pretrained(args.model)
    else:
        model = recommender.train(items, histories, args.steps)
        if args.model:
            model.save_pretrained(args.model)
    study = Study(model, items, histories)
    study.ours(0, 2, grammar=study.grammar)  # the first call imports much
    print(f"1 thread, torch {torch.__version__}, transformers {transformers.__version__}\n")
    for name in args.parts:
        torch.manual_seed(0)
        parts[name](study)


if __name__ == "__main__":
    main()
