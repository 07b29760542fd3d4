"""Time six workloads beside stock `generate`, CTranslate2 and vLLM, interleaved, on new inputs for each seed.

float32 runs against CTranslate2's float32, and bfloat16 against its int8 and against vLLM. A peer runs in
several settings, and its fastest one counts. The file goes through the command,
which counts as optimized. The profile is of the first seed.
"""

import copy
import random
import signal
import sys
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from operator import sub
from pathlib import Path

import ctranslate2_peer
import floors
import measuring
import torch
import workloads
from benchmark_tables import Result, report
from measuring import SMOLLM, T5, measure
from peers import CTranslate2, Vllm
from workloads import COMPILED, DEFAULT, OPTIMIZED, STOCK, WORKLOADS

import sbs_decode


@cache
def load_models(*arguments):
    model = measuring.load(*arguments)
    return model, sbs_decode.optimize(copy.deepcopy(model))


class Contest:
    """The modes and the peer that run one workload in one dtype."""

    def __init__(self, workload, dtype, args, peers):
        self.workload, self.args, self.result = workload, args, Result()
        if workload.is_file:
            self.calls = {OPTIMIZED: partial(workloads.sample_file, dtype, args.device)}
        else:
            model, optimized = load_models(workload.model, args.device, dtype, args.random_weights)
            self.calls = {
                mode: partial(workloads.generate, optimized if mode == OPTIMIZED else model, mode)
                for mode in args.modes
            }
        self.peers = {name: call for peer in peers for name, call in peer.settings(workload, dtype)}
        self.modes, self.result.peers = [*self.calls, *self.peers], [*self.peers]
        self.result.costs.update({mode: [] for mode in self.modes})

    def warm_up(self, spare_inputs, rounds):
        short = self.workload._replace(max_new_tokens=2)
        for peer in self.peers.values():
            peer(short, spare_inputs.ids()[: ctranslate2_peer.BATCH_SIZE])
        if self.workload.is_file:
            one_line = spare_inputs._replace(sentences=["Yes."])
            self.start_up = partial(self.calls[OPTIMIZED], short, one_line, 0)
            self.result.start_up = min(measure(self.start_up, self.args.device) for _ in range(3))
            return
        for mode, call in [*self.calls.items()]:
            try:
                call(short, spare_inputs, 0)
                if self.args.device.type != "cpu" and mode in (COMPILED, OPTIMIZED):
                    for seed, inputs in rounds.items():  # these compile and record a graph for each new shape
                        call(self.workload, inputs, seed)
            except Exception:
                traceback.print_exc()
                self.modes.remove(mode)
                del self.calls[mode], self.result.costs[mode]
                self.result.failed.append(mode)

    def time(self, mode, inputs, seed):
        if mode in self.peers:
            self.result.costs[mode].append(self.peers[mode](self.workload, inputs.ids()))
            return
        outputs = []
        has_rows = mode == OPTIMIZED and self.args.device.type == "cpu" and not workloads.IS_FIRST_RELEASE
        with floors.counting_rows() if has_rows else nullcontext() as rows:
            call = partial(self.calls[mode], self.workload, inputs, seed)
            cost = measure(lambda: outputs.append(call()), self.args.device)
        if start_up := self.result.start_up:
            cost = cost._replace(seconds=cost.seconds - start_up.seconds)
        self.result.costs[mode].append(cost)
        if has_rows:
            self.result.rows += sum(rows)
            self.result.nodes += floors.trie_nodes(workloads.sequences(*outputs))

    def profile(self, inputs, seed):
        if OPTIMIZED in self.calls and self.args.device.type == "cpu":
            profile = floors.profiled(partial(self.calls[OPTIMIZED], self.workload, inputs, seed))
            if self.workload.is_file:
                profile = floors.Profile(*map(sub, profile, floors.profiled(self.start_up)))
            self.result.profile = profile


def run_workload(name, args, peers=(), turn=nullcontext):
    """The result in each dtype. Only its `turn` is timed."""
    sbs_decode.install()
    workload = WORKLOADS[name]
    if workload.is_file:
        workload = workload._replace(sentences=args.lines)
    if args.random_weights:  # such a model never stops by itself
        limit = 4 if args.random_weights == "tiny" else 64
        workload = workload._replace(max_new_tokens=min(workload.max_new_tokens, limit))
        draw = partial(workloads.random_inputs, workload)
    else:
        draw = partial(workloads.draw_inputs, workload, measuring.read_lines(args.source))
    rounds = {seed: draw(seed, args.device) for seed in args.seeds}

    contests = {dtype: Contest(workload, dtype, args, peers) for dtype in args.dtype}
    for contest in contests.values():
        contest.warm_up(draw(max(args.seeds) + 1, args.device), rounds)
    entries = [(contest, mode) for contest in contests.values() for mode in contest.modes]
    with turn():
        for seed, inputs in rounds.items():
            for contest, mode in random.Random(seed).sample(entries, len(entries)):
                contest.time(mode, inputs, seed)
        for contest in contests.values() if args.profile else ():
            contest.profile(rounds[args.seeds[0]], args.seeds[0])
    return {(name, dtype): contest.result for dtype, contest in contests.items()}


def run_in_sequence(args, turn=nullcontext):
    models, peers = {WORKLOADS[name].model for name in args.workloads}, []
    with ExitStack() as stack:
        if args.ctranslate2 and T5 in models:
            has_choice = args.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
            peers += [CTranslate2(stack, args.device, each) for each in [None, *["AVX2"] * has_choice]]
        if args.vllm and SMOLLM in models and "bfloat16" in args.dtype:
            peers += [Vllm(stack, args.vllm, dtype) for dtype in args.vllm_dtype]
        # CTranslate2 may still be converting its model. Its workloads come first, and their warm-up waits.
        return [run_workload(name, args, peers, turn) for name in args.workloads]


def run_beside_others(args):
    """Processes that share the lock file compile at once, and are then timed one at a time."""
    import fcntl

    @contextmanager
    def turn():
        signal.alarm(0)
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield

    with args.lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        signal.alarm(args.patience)  # it ends this process, for which the others would wait
        return run_in_sequence(args, turn)


def parse_arguments():
    parser = measuring.parser(__doc__, dtypes=["float32", "bfloat16"])
    add, modes = parser.add_argument, [*STOCK, DEFAULT, OPTIMIZED]
    examples = Path(__file__).parents[1] / "examples" / "sentences.en"
    add("--source", type=Path, default=examples, help="English sentences")
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--lines", type=int, default=WORKLOADS["file"].sentences, help="of the file")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--modes", nargs="+", choices=[*modes, COMPILED], default=modes, help=f"(default: not {COMPILED})")
    add("--ctranslate2", action="store_true", help="add that peer, which must be installed")
    add("--vllm", type=Path, metavar="VENV", help="add that peer, from the environment of vllm_server.sh")
    add("--vllm-dtype", nargs="+", default=["float32", "bfloat16"], help="each takes minutes to compile")
    add("--no-profile", dest="profile", action="store_false", help="save a second call of each workload")
    add(
        "--lock", type=Path, help="a file shared with other runs of one workload, so that each is timed alone"
    )
    add("--patience", type=int, default=0, help="with --lock, the seconds after which to give up compiling")
    args = parser.parse_args()

    possible = [name for name, each in WORKLOADS.items() if not (each.is_file and args.random_weights)]
    if set(args.workloads or ()) - set(possible):
        parser.error("the file needs the pretrained checkpoint")
    args.workloads = [name for name in possible if name in (args.workloads or possible)]
    if (args.ctranslate2 or args.vllm) and (args.random_weights or args.lock):
        parser.error("the peers run the pretrained checkpoints, one workload after another")
    if args.vllm and not (args.vllm / "bin" / "python").exists():
        parser.error(f"{args.vllm} is no virtual environment: `scripts/vllm_server.sh true` makes one")
    return args


def main():
    args = parse_arguments()
    print(measuring.describe(args), end="\n\n", flush=True)
    parts = run_beside_others(args) if args.lock else run_in_sequence(args)
    results = {key: result for part in parts for key, result in part.items()}
    report(results)
    if failed := {mode for result in results.values() for mode in result.failed}:
        sys.exit(f"no timings for {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
