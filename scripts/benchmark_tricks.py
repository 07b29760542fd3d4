"""Time a workload with and without each trick of the CPU engine. One that gains under a tenth should go."""

import copy
import json
import math
from functools import cache, partial
from pathlib import Path
from unittest import mock

import measuring
from benchmark_features import SCHEMA, catalogue
from measuring import SMOLLM, T5, print_table, seconds
from workloads import WORKLOADS, Workload, draw_inputs, load_tokenizer

import sbs_decode

LOADS = WORKLOADS | {
    "wide-prompt": Workload(SMOLLM, 64, 1.0, 12, prompt_tokens=1500),
    "wide-source": Workload(T5, 128, 0.5, 32, prompt_tokens=1024),
    "schema": Workload(SMOLLM, 2, 1.0, 32),
    "catalogue": Workload(T5, 50, 1.0, 4, sentences=8),
}
# What to replace, and by what. Then the workload, and whether its model is optimized.
TRICKS = {
    "oneDNN": ("hf.engine.linear.IS_X86", False, "short-prompt", False),
    "Weights in 16 bits": ("hf.compat.fbgemm_linear", lambda: None, "single", True),
    "Fused layers, Llama": ("hf.engine.fast_layers.fuse_layers", id, "short-prompt", True),
    "Fused layers, T5": ("hf.engine.fast_layers.fuse_layers", id, "single", True),
    "Norms": ("hf.compat.is_rms_norm", lambda kind: False, "short-prompt", False),
    "Waiting": ("search.frontier._LEAST_ROWS", math.inf, "wide", True),
    "Drafts": ("search.frontier._LONGEST_DRAFT", 0, "single", False),
    "Drafts of forced text": ("hf.engine.plan._is_guide", lambda rule: False, "schema", True),
    "Shared prompt": ("hf.engine.pool_cache.MIN_SHARED_PROMPT", math.inf, "wide-prompt", True),
    "Shared source": ("hf.engine.pool_cache._MIN_DENSE_SOURCE", math.inf, "wide-source", True),
    "Skipping single items": ("hf.engine.plan.SkippingRunner", lambda runner, *_: runner, "catalogue", True),
}


def arguments(name, lines, seed, device):
    workload, tokenizer = LOADS[name], load_tokenizer(LOADS[name].model)
    settings = {"k": workload.k, "temperature": workload.temperature, "seed": seed, "tokenizer": tokenizer}
    settings["max_new_tokens"] = workload.max_new_tokens
    if name == "schema":
        chat = [{"role": "user", "content": f"Invent a person, as JSON that fits {json.dumps(SCHEMA)}"}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        return settings | {**inputs, "grammar": sbs_decode.Grammar.json_schema(SCHEMA), "conditional": False}
    settings |= {"grammar": catalogue(10_000), "conditional": False} if name == "catalogue" else {}
    return settings | draw_inputs(workload, lines, seed, device).tensors


def main():
    parser = measuring.parser(__doc__)
    examples = Path(__file__).parents[1] / "examples" / "sentences.en"
    parser.add_argument("--source", type=Path, default=examples, help="English sentences")
    parser.add_argument("--seeds", type=int, default=3, help="four times as many for a single sentence")
    parser.add_argument("--tricks", nargs="+", choices=TRICKS, default=TRICKS)
    args = parser.parse_args()
    print(measuring.describe(args), end="\n\n", flush=True)
    lines, load = measuring.read_lines(args.source), cache(measuring.load)

    def row(trick):
        target, replacement, name, is_optimized = TRICKS[trick]
        without = mock.patch(f"sbs_decode.{target}", replacement)
        models = [copy.deepcopy(load(LOADS[name].model, args.device, args.dtype)) for _ in range(2)]
        calls = [partial(sbs_decode.sample, model) for model in models]
        calls[1] = without(calls[1])
        sbs_decode.optimize(models[0], is_optimized)
        without(sbs_decode.optimize)(models[1], is_optimized)
        totals = [0, 0]
        for seed in range(-1, args.seeds * (4 if name == "single" else 1)):
            given = arguments(name, lines, abs(seed), args.device)
            for side in (seed % 2, 1 - seed % 2):
                if seed < 0:
                    calls[side](**given | {"max_new_tokens": 4})
                else:
                    totals[side] += seconds(partial(calls[side], **given), args.device)
        return trick, name + ", without `optimize`" * (not is_optimized), f"{totals[1] / totals[0]:.2f}"

    print_table(["Trick", "Workload", "Time without it, over that with it"], map(row, args.tricks))


if __name__ == "__main__":
    main()
