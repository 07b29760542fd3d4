"""Sample from a tiny random model of every causal and sequence-to-sequence architecture, and check it.

Run from a checkout, on Linux: python scripts/sweep_architectures.py [MODEL_TYPE ...]
The exit status is 1 if any architecture gives wrong scores, or fails where stock beam search runs.
"""

import argparse
import contextlib
import multiprocessing
import resource
import sys
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests",)]

from tiny_models import random_prompts, tiny_model
from toys import assert_rescores, drawn, padded_batch

from sbs_decode import Samples, optimize, sample
from sbs_decode.hf.engine import linear

FAMILIES = {
    "causal": (AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
PROMPT_LENGTHS = [(2, 7), (66, 70), (5,)]
SETTINGS = {"max_new_tokens": 6}
TOLERANCE = 1e-3
CPU_SECONDS, MEMORY_BYTES = 20, 6 * 2**30

RIGHT, AS_STOCK, REFUSED = "right", "as stock sampling", "refused"
WRONG, FAILED, NO_STOCK, NOT_BUILT = "WRONG", "FAILED", "stock beam search fails", "not built"


def judge(model_type: str, family: str) -> tuple[str, str]:
    """A verdict and its detail."""
    try:
        model = tiny_model(model_type, FAMILIES[family][0])
        model.generate(**padded_batch(model, random_prompts(5)), max_new_tokens=2)
    except Exception as error:
        return NOT_BUILT, repr(error)
    verdicts = [judge_batch(model, random_prompts(*lengths)) for lengths in PROMPT_LENGTHS]
    linear._MIN_WEIGHTS = 0  # so that even these layers take the optimised path
    verdicts.append(judge_batch(optimize(model), random_prompts(2, 7)))
    verdict, detail = max(verdicts, key=lambda each: [RIGHT, AS_STOCK, REFUSED, FAILED, WRONG].index(each[0]))
    try:
        model.generate(**padded_batch(model, random_prompts(2, 7)), num_beams=3, **SETTINGS)
    except Exception:
        return (verdict if verdict == WRONG else f"{NO_STOCK}; ours {verdict}"), detail
    return verdict, detail


def judge_batch(model: Any, prompts: list[list[int]]) -> tuple[str, str]:
    try:
        samples = sample(model, **padded_batch(model, prompts), k=3, seed=0, **SETTINGS)
    except Exception as error:
        is_ours = "sbs_decode" in Path(_raised_in(error)).parts
        is_refusal = is_ours and isinstance(error, ValueError | NotImplementedError)
        return REFUSED if is_refusal else FAILED, repr(error)
    try:
        assert_rescores(model, prompts, samples, tolerance=TOLERANCE)
    except Exception as error:
        # Some models' own cached decoding disagrees with their cache-free pass, or they have no such pass.
        gap = gap_to_stock_sampling(model, prompts, samples)
        return AS_STOCK if gap < TOLERANCE else WRONG, f"{len(prompts[0])} tokens, gap {gap:.1g}: {error}"
    return RIGHT, ""


def gap_to_stock_sampling(model: Any, prompts: list[list[int]], samples: Samples) -> float:
    """The largest difference from the log-probability that stock `generate` gives each sequence alone."""
    gaps = []
    for prompt, sequences, log_probs in zip(prompts, drawn(samples), samples.log_probs, strict=True):
        for tokens, log_prob in zip(sequences, log_probs, strict=True):
            forced = iter(tokens)
            output = model.generate(
                **padded_batch(model, [prompt]),
                prefix_allowed_tokens_fn=lambda *_, forced=forced: [next(forced)],
                max_new_tokens=len(tokens),
                output_logits=True,
                return_dict_in_generate=True,
            )
            steps = torch.cat(output.logits).log_softmax(-1)
            gaps.append(abs(float(steps[range(len(tokens)), list(tokens)].sum() - log_prob)))
    return max(gaps)


def _raised_in(error: Exception) -> str:
    return traceback.extract_tb(error.__traceback__)[-1].filename


def judge_apart(model_type: str, family: str) -> tuple[str, str]:
    """Judge in a child process, since an architecture that did not shrink could use up the machine."""

    def run(results: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        with contextlib.redirect_stdout(None):  # Reformer prints
            verdict, detail = judge(model_type, family)
        results.send((verdict, detail[:200]))

    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run, args=(writer,))
    child.start()
    child.join()
    return reader.recv() if reader.poll() else (FAILED, f"exit status {child.exitcode}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    chosen = parser.parse_args().model_types
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    judge_batch(tiny_model("llama"), [[3]])  # so that the children inherit what all of them import

    counts: Counter[str] = Counter()
    for family, (_, model_types) in FAMILIES.items():
        for model_type in model_types:
            if model_type in chosen or not chosen:
                verdict, detail = judge_apart(model_type, family)
                counts[verdict] += 1
                print(f"{family:8}{model_type:28}{verdict:20} {' '.join(detail.split())}", flush=True)
    print(f"\ntransformers {transformers.__version__}: {counts.total()} architectures")
    for verdict, count in counts.most_common():
        print(f"{count:5} {verdict}")
    return int(bool(counts[WRONG] or counts[FAILED]))


if __name__ == "__main__":
    sys.exit(main())
