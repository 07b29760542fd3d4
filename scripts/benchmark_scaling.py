"""Time the selection step against the textbook one, and see how time and memory grow with the work."""

import copy
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import mean, median

import measuring
import torch
from measuring import SMOLLM, T5, measure, print_table, seconds

import sbs_decode
from sbs_decode.search.beam import select
from sbs_decode.search.engine import Engine
from sbs_decode.search.gumbel import Nodes, condition_on_maximum
from sbs_decode.search.noise import root_keys
from sbs_decode.search.vocabulary import Blocks, NextTokens
from sbs_decode.strategies.stochastic_beam import stochastic_beam


def random_model(batch_size, vocab_size, length, device):
    """A model that costs one copy of its logits per step, so that the search is all there is to measure."""
    logits = 3 * torch.randn(16, vocab_size, device=device)
    return sbs_decode.SequenceModel(
        step=lambda prefixes: logits[prefixes.parents % 16],
        is_finished=lambda prefixes: prefixes.inputs < 0,
        max_length=length,
        batch_size=batch_size,
        device=device,
    )


def textbook_step(logits, nodes):
    """The paper's step: noise and conditioning for all k·V children, in float64 as ours are."""
    log_probs = nodes.log_probs[..., None] + logits.log_softmax(-1).unflatten(0, nodes.log_probs.shape)
    gumbels = condition_on_maximum(log_probs - torch.rand_like(log_probs).log_().neg_().log_(), nodes.gumbels)
    return gumbels.flatten(1).topk(nodes.gumbels.shape[1])


def two_level_step(logits, nodes, rows, blocks):
    next_tokens = NextTokens(logits, rows, blocks=blocks)
    return select(nodes, next_tokens), next_tokens.predictions()


def warm_seconds(call, device):
    """The median of calls in a row, so that neither step pays for the memory that the other gave back."""
    return median(seconds(call, device) for _ in range(7))


def selection(args):
    table = []
    for batch_size, k, vocab_size in [
        (1, 10, 32128),
        (8, 10, 32128),
        (1, 250, 32128),
        (1, 16, 49152),
        (1, 64, 151936),
    ]:
        rows = torch.arange(batch_size * k, device=args.device).view(batch_size, k)
        logits, blocks = (
            3 * torch.randn(batch_size * k, vocab_size, device=args.device),
            Blocks(vocab_size, args.device),
        )
        roots = Nodes.roots(root_keys(0, batch_size).to(args.device), k)
        nodes = select(roots, NextTokens(logits, rows, blocks=blocks)).nodes
        steps = partial(textbook_step, logits, nodes), partial(two_level_step, logits, nodes, rows, blocks)
        with torch.inference_mode():
            rounds = [[warm_seconds(step, args.device) for step in steps] for _ in range(5)]
        textbook, ours = (1000 * median(each) for each in zip(*rounds, strict=True))
        table.append(
            [
                f"{batch_size}, {k}, {vocab_size:,}",
                f"{textbook:.1f}",
                f"{ours:.2f}",
                f"{textbook / ours:.1f}x",
            ]
        )
    print_table(["Inputs, k, V", "textbook ms", "two-level ms", "ratio"], table)


class FreeRunner:
    """Like `random_model`, for prefixes of any lengths. It notes when each pass began, and at which token."""

    mixes_depths = True

    def __init__(self, vocab_size):
        self.table, self.passes = 3 * torch.randn(16, vocab_size), []

    def logits(self, trie, wanted, live):
        self.passes.append((time.perf_counter(), trie.lengths[wanted].max()))
        return wanted, self.table[torch.from_numpy(wanted % 16)]

    def scores(self, trie, prefixes, logits):
        return logits

    def finished(self, trie, prefixes):
        return prefixes < 0


def step_cost(args):
    """The search's own time between two calls of a model that costs next to nothing."""
    model, passes, runner = random_model(8, 100, 3100, args.device), [], FreeRunner(100)

    def step(prefixes):
        passes.append((time.perf_counter(), prefixes.tokens.shape[1]))
        return model.step(prefixes)

    def costs(passes):
        gaps = [(token, later - earlier) for (earlier, token), (later, _) in pairwise(passes)]
        near = ([gap for token, gap in gaps if abs(token - middle) <= 20] for middle in (30, 300, 3000))
        return [f"{1000 * mean(each):.2f}" for each in near]

    sbs_decode.stochastic_beam_search(replace(model, step=step), 16, seed=0)
    engine = Engine(runner, runner, 8, 3100, 1.0, args.device, prefers_frontier=True, speculates=True)
    stochastic_beam(engine, root_keys(0, 8), 16)
    rows = [["beam", *costs(passes)], ["frontier", *costs(runner.passes)]]
    print_table(["128 rows, ms per step at token", "30", "300", "3,000"], rows)


def growth(args):
    model = measuring.load(T5, args.device, args.dtype, args.random_weights)
    large_vocabulary = copy.deepcopy(model)
    large_vocabulary.resize_token_embeddings(10 * model.config.vocab_size, mean_resizing=False)

    def cost(model=model, batch_size=2, k=10, length=24):
        ids = torch.randint(3, 32000, (batch_size, 24), generator=torch.Generator().manual_seed(0))
        settings = {"k": k, "seed": 0, "max_new_tokens": length, "min_new_tokens": length}
        return measure(partial(sbs_decode.sample, model, ids.to(args.device), **settings), args.device)

    cost()
    costs = {
        "2 inputs, k=10, 24 tokens": cost(),
        "10 times k": cost(k=100),
        "10 times the inputs": cost(batch_size=20),
        "10 times the length": cost(length=240),
        "10 times the vocabulary": cost(large_vocabulary),
    }
    print_table(
        ["t5-small", "seconds", "peak MB"],
        [[name, f"{s:.2f}", f"{mb:.0f}"] for name, (s, mb) in costs.items()],
    )


def memory(args):
    k, vocab_size = 1000, 150_000
    search = partial(sbs_decode.stochastic_beam_search, random_model(1, vocab_size, 4, args.device), k)
    buffers = measure(search, args.device).megabytes / (4e-6 * k * vocab_size)
    print(f"k={k:,} and V={vocab_size:,}: the peak is {buffers:.2f} times one step's logits\n")

    model = measuring.load(SMOLLM, args.device, args.dtype, args.random_weights)
    ids = torch.randint(3, 32000, (1, 2000), device=args.device)
    settings = {"num_beams": 64, "num_return_sequences": 64, "max_new_tokens": 4}
    sbs_decode.sample(model, ids[:, :4], k=2, max_new_tokens=2)  # weights that are mapped from disk load now
    costs = {"sample": measure(partial(sbs_decode.sample, model, ids, **settings), args.device)}
    if args.stock_beam:
        costs["stock beam"] = measure(partial(model.generate, ids, **settings), args.device)
    costs["optimize, once"] = measure(partial(sbs_decode.optimize, model), args.device)
    print_table(
        ["SmolLM2, 2,000 + 4 tokens, k=64", "seconds", "peak MB"],
        [[name, f"{s:.2f}", f"{mb:.0f}"] for name, (s, mb) in costs.items()],
    )


def main():
    parts = {part.__name__: part for part in (selection, step_cost, growth, memory)}
    parser = measuring.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--stock-beam", action="store_true", help="add its memory, which takes 10 GB and minutes on a CPU"
    )
    args = parser.parse_args()
    print(measuring.describe(args), end="\n\n")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
