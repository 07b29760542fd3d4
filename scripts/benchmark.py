"""Time five workloads against stock `generate`, interleaved, with new inputs for each seed."""

import copy
import multiprocessing
import random
from collections import defaultdict
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import ctranslate2_peer
import measuring
import torch
from measuring import SMOLLM, T5, measure, print_table
from transformers import AutoTokenizer

import sbs_decode
from sbs_decode.text.files import read_lines


class Workload(NamedTuple):
    model: str
    k: int
    temperature: float
    max_new_tokens: int
    sentences: int = 1
    max_words: int = 1000
    prompt_tokens: int = 0


WORKLOADS = {
    "batch": Workload(T5, 10, 0.5, 128, sentences=8),
    "single": Workload(T5, 10, 0.5, 128, max_words=12),
    "wide": Workload(T5, 250, 0.2, 128, max_words=20),
    "long-prompt": Workload(SMOLLM, 16, 1.0, 32, prompt_tokens=512),
    "short-prompt": Workload(SMOLLM, 16, 1.0, 64, prompt_tokens=16),
}
STOCK = ("stock sampling", "stock beam", "stock beam sampling")
COMPILED, CTRANSLATE2 = "compiled sampling", "CTranslate2 beam"
OURS = ("default", "optimized")


def draw_inputs(workload, lines, seed):
    rng, tokenizer = random.Random(seed), AutoTokenizer.from_pretrained(workload.model)
    if workload.prompt_tokens:
        start = rng.randrange(len(lines))
        text = " ".join(lines[(start + i) % len(lines)] for i in range(100))
        return tokenizer([text], return_tensors="pt", truncation=True, max_length=workload.prompt_tokens)
    fitting = [line for line in lines if 5 <= len(line.split()) <= workload.max_words]
    texts = [f"translate English to French: {line}" for line in rng.choices(fitting, k=workload.sentences)]
    return tokenizer(texts, return_tensors="pt", padding=True)


def random_inputs(workload, seed):
    shape = (workload.sentences, workload.prompt_tokens or min(32, 2 * workload.max_words))
    ids = torch.randint(3, 32000, shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def generate_calls(model, optimized, workload, inputs, seed, with_compiled):
    common = {**inputs, "num_return_sequences": workload.k, "max_new_tokens": workload.max_new_tokens}
    beam = {"num_beams": workload.k, "length_penalty": 0.0}
    sampling = {"do_sample": True, "temperature": workload.temperature, "top_k": 0}
    ours = {"strategy": "stochastic_beam", "temperature": workload.temperature, "seed": seed}
    ours["return_dict_in_generate"] = True
    modes = [(model, sampling), (model, beam), (model, beam | sampling), (model, ours), (optimized, ours)]
    modes = dict(zip(STOCK + OURS, modes, strict=True))
    if with_compiled:  # with a static cache, `generate` compiles its step on a GPU
        modes[COMPILED] = model, sampling | {"cache_implementation": "static"}
    return {name: partial(each.generate, **common, **settings) for name, (each, settings) in modes.items()}


def count_work(call, model):
    """A call's forward rows, the nodes of its samples' trie, and the seconds of its linear layers alone."""
    products = []
    hooks = [
        module.register_forward_pre_hook(
            lambda layer, args: products.append((layer, args[0].shape[:-1].numel()))
        )
        for module in model.modules()
        if isinstance(module, torch.nn.Linear)
    ]
    samples = call()
    for hook in hooks:
        hook.remove()

    shapes = {(rows, layer.in_features) for layer, rows in products}
    operands = {shape: torch.randn(shape, dtype=model.dtype, device=model.device) for shape in shapes}

    @torch.inference_mode()
    def multiply():
        for layer, rows in products:
            layer.forward(operands[rows, layer.in_features])

    nodes = sum(
        len({tuple(ids[:end]) for ids, length in zip(*row, strict=True) for end in range(length)})
        for row in zip(samples.tokens.tolist(), samples.lengths.tolist(), strict=True)
    )
    forward_rows = sum(rows for layer, rows in products if layer.out_features == model.config.vocab_size)
    return forward_rows, nodes, measuring.seconds(multiply, model.device)


def prepare(workload, args):
    """The models, and for each seed the inputs and each mode's call, all warm."""
    model = measuring.load(workload.model, args)
    optimized = sbs_decode.optimize(copy.deepcopy(model))
    rounds = []
    for seed in args.seeds:
        inputs = (
            random_inputs(workload, seed)
            if args.random_weights
            else draw_inputs(workload, read_lines(args.source), seed)
        )
        inputs = {name: tensor.to(args.device) for name, tensor in inputs.items()}
        calls = generate_calls(model, optimized, workload, inputs, seed, args.compiled)
        if not rounds:
            for call in calls.values():
                call(max_new_tokens=2)
        if args.device.type != "cpu":  # these compile, and then record a graph, for each new shape
            for name in calls.keys() & {COMPILED, "optimized"}:
                calls[name]()
        rounds.append((seed, inputs, calls))
    return optimized, rounds


def run_workload(name, args, peer_process=None, turn=nullcontext):
    """Each mode's cost for each seed, and on a CPU our work for each seed. It is timed during its `turn`."""
    sbs_decode.install()
    workload = WORKLOADS[name]
    if args.random_weights:  # such a model never stops by itself
        workload = workload._replace(
            max_new_tokens=min(workload.max_new_tokens, 4 if args.random_weights == "tiny" else 64)
        )
    optimized, rounds = prepare(workload, args)
    with turn():
        return time_rounds(workload, optimized, rounds, args, peer_process)


def time_rounds(workload, optimized, rounds, args, peer_process):
    costs, work = defaultdict(list), []
    for seed, inputs, calls in rounds:
        for name in random.Random(seed).sample(list(calls), len(calls)):
            torch.manual_seed(seed)
            costs[name].append(measure(calls[name], args.device))
        if args.ctranslate2 and workload.model == T5:
            rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
            sources = [ids[mask].tolist() for ids, mask in rows]
            settings = workload.k, workload.max_new_tokens
            costs[CTRANSLATE2].append(
                peer_process.submit(ctranslate2_peer.beam_search, args, sources, *settings).result()
            )
        if args.device.type == "cpu":
            work.append(count_work(calls["optimized"], optimized))
    return costs, work


@contextmanager
def _turn(barrier, lock):
    barrier.wait()
    with lock:
        yield


def run_together(args):
    """A process for each workload. All compile at once, and are then timed one at a time."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(args.workloads), context) as pool:
        barrier = manager.Barrier(len(args.workloads))
        turn = partial(_turn, barrier, manager.Lock())
        futures = {name: pool.submit(run_workload, name, args, turn=turn) for name in args.workloads}
        done, _ = wait(futures.values(), return_when=FIRST_EXCEPTION)
        barrier.abort()  # after a failure, the others would wait for ever
        for future in done:
            future.result()
        return {name: future.result() for name, future in futures.items()}


def speed_up(costs, peers, ours):
    """The fastest peer's total time over ours, with the range over the seeds."""
    seconds = {name: [cost.seconds for cost in each] for name, each in costs.items()}
    if not seconds.keys() >= set(peers):
        return ""
    theirs = min((seconds[name] for name in peers), key=sum)
    ratios = [their / our for their, our in zip(theirs, seconds[ours], strict=True)]
    return f"{sum(theirs) / sum(seconds[ours]):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"


def report(results):
    modes = [
        mode
        for mode in (*STOCK, COMPILED, CTRANSLATE2, *OURS)
        if any(mode in costs for costs, _ in results.values())
    ]
    for title, cell in {
        "Mean seconds": lambda costs: f"{mean(cost.seconds for cost in costs):.2f}",
        "Peak MB": lambda costs: f"{max(cost.megabytes for cost in costs):.0f}",
    }.items():
        rows = [
            [name, *(cell(costs[mode]) if mode in costs else "" for mode in modes)]
            for name, (costs, _) in results.items()
        ]
        print_table([title, *modes], rows)

    peers = {"fastest stock": STOCK, "beam sampling": STOCK[2:]}
    peers |= {peer: [peer] for peer in (COMPILED, CTRANSLATE2) if peer in modes}
    print_table(
        ["Speed-up", *(f"{ours} over {peer}" for peer in peers for ours in OURS)],
        [
            [name, *(speed_up(costs, each, ours) for each in peers.values() for ours in OURS)]
            for name, (costs, _) in results.items()
        ],
    )

    rows = []
    for name, (costs, work) in results.items():
        if work:
            forward_rows, nodes, floor = map(sum, zip(*work, strict=True))
            seconds = sum(cost.seconds for cost in costs["optimized"])
            rows.append([name, f"{forward_rows / nodes:.2f}", f"{seconds / floor:.2f}"])
    if rows:
        print_table(["Work", "forward rows / trie nodes", "optimized time / its linear layers alone"], rows)


def main():
    parser = measuring.parser(__doc__)
    parser.add_argument(
        "--source", default=Path(__file__).parents[1] / "examples/sentences.en", help="English sentences"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    ctranslate2_peer.add_option(parser)
    parser.add_argument(
        "--compiled", action="store_true", help="add stock sampling with a static cache, which a GPU compiles"
    )
    parser.add_argument(
        "--together", action="store_true", help="compile all workloads at once, with memory for all"
    )
    args = parser.parse_args()
    if args.ctranslate2 and (args.random_weights or args.together):
        parser.error("--ctranslate2 runs the pretrained checkpoint, one workload after another")

    print(measuring.describe(args), end="\n\n")
    if args.together:
        report(run_together(args))
        return
    with ctranslate2_peer.process() as peer_process:
        report({name: run_workload(name, args, peer_process) for name in args.workloads})


if __name__ == "__main__":
    main()
