"""Check `sample`, `rescore`, its gradient and `extend` on a tiny random model of every architecture.

Run from a checkout, on Linux: python scripts/sweep_architectures.py [MODEL_TYPE ...]
The exit status is 1 if any architecture is wrong or fails. Only the library's own `UnsupportedError`
counts as a refusal.
"""

import argparse
import contextlib
import multiprocessing
import resource
import sys
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import architecture_checks as checks
from tiny_media_models import UNUSED_TOKENS, tiny_media_model
from tiny_models import UNGROUPED, WIDE, random_prompts, tiny_model
from toys import assert_rescores, padded_batch

from sbs_decode import optimize, sample
from sbs_decode.errors import UnsupportedError
from sbs_decode.hf.engine import linear

FAMILIES = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "image": ("AutoModelForImageTextToText", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "speech": ("AutoModelForSpeechSeq2Seq", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
}
SETTINGS = {"k": 3, "seed": 0, "max_new_tokens": 6}
CPU_SECONDS, MEMORY_BYTES = 60, 6 * 2**30

RIGHT, AS_STOCK, REFUSED = "right", "as stock sampling", "refused"
NO_GRADIENT = "gradient refused"
WRONG, FAILED, NOT_BUILT = "WRONG", "FAILED", "not built"


class Finding(NamedTuple):
    verdict: str
    uses_tree: bool = False
    detail: str = ""


def judge(model_type: str, family: str) -> Finding:
    auto_class = getattr(transformers, FAMILIES[family][0])
    try:
        if family in ("image", "speech"):
            check, built = check_media, tiny_media_model(model_type, auto_class)
        else:
            check, built = (
                check_text,
                (text_model(model_type, auto_class), wide_models(model_type, auto_class)),
            )
    except Exception as error:
        return Finding(NOT_BUILT, detail=repr(error))
    try:
        with checks.mixing_depths():
            return check(*built)
    except AssertionError as error:
        return Finding(WRONG, detail=str(error))
    except Exception as error:
        return Finding(REFUSED if isinstance(error, UnsupportedError) else FAILED, detail=repr(error))


def text_model(model_type, auto_class, sizes=None):
    model = tiny_model(model_type, auto_class, sizes=sizes)
    model.generate(**padded_batch(model, random_prompts(5)), max_new_tokens=2)
    return model


def wide_models(model_type, auto_class):
    """With and without grouped heads, as far as stock `generate` runs at such sizes."""
    models = {}
    for sizes in (WIDE, WIDE | UNGROUPED):
        with contextlib.suppress(Exception):
            model = text_model(model_type, auto_class, sizes)
            models[model.num_parameters()] = model
    return [*models.values()]


def check_text(model, wide) -> Finding:
    prompts = random_prompts(2, 3)  # short enough for the tree to take sliding windows
    inputs = padded_batch(model, prompts)
    uses_tree = checks.decoder_of(model, padded_batch(model, prompts[1:])) == "TreeRunner"
    is_plain = scores_are_plain(model, prompts) & scores_are_plain(model, random_prompts(66, 70))

    # The other caches, on layers that take the optimised path however small they are.
    others = [("rows", (2, 7)), ("rows", (66, 70)), ("rows", (5,))]
    for cache, lengths in others + uses_tree * [("masked", (2, 3)), ("masked", (66, 70)), ("pool", (2, 3))]:
        with checks.preferring(cache), mock.patch.object(linear, "_MIN_WEIGHTS", 0):
            is_plain &= scores_are_plain(optimize(model), random_prompts(*lengths))

    for each in wide:
        scores_are_plain(each, prompts)
        for lengths in [(2, 3), (64,)]:
            scores_are_plain(optimize(each), random_prompts(*lengths))

    samples = sample(model, **inputs, **SETTINGS)
    checks.assert_any_depths_agree(model, inputs, samples)
    checks.assert_extends(model, inputs, samples)
    plain_total = (lambda: checks.plain_text_total(model, prompts, samples)) if is_plain else None
    try:
        checks.assert_rescore_and_gradient(model, inputs, samples, plain_total)
    except UnsupportedError as error:
        return Finding(NO_GRADIENT, uses_tree, repr(error))
    return Finding(RIGHT if is_plain else AS_STOCK, uses_tree, f"{len(wide)} wide")


def scores_are_plain(model, prompts) -> bool:
    """True if they equal a cache-free pass. Otherwise they must equal the model's own cached decoding."""
    samples = sample(model, **padded_batch(model, prompts), **SETTINGS)
    try:
        assert_rescores(model, prompts, samples, tolerance=checks.TOLERANCE)
    except Exception as error:  # some models have no such pass
        for index, prompt in enumerate(prompts):
            gap = checks.gap_to_stock_sampling(model, padded_batch(model, [prompt]), samples.select(index))
            if not gap < checks.TOLERANCE:
                raise AssertionError(f"{len(prompt)} tokens, gap {gap:.1g}: {error}") from error
        return False
    return True


def check_media(model, inputs) -> Finding:
    settings = {"suppress_tokens": UNUSED_TOKENS}
    samples = sample(model, **inputs, **SETTINGS, **settings)
    try:
        with torch.no_grad():
            is_plain = (
                checks.plain_media_log_probs(model, inputs, samples) - samples.log_probs
            ).abs().max() < checks.TOLERANCE
    except Exception:  # some models build their prompt inside `generate`
        is_plain = False
    if not is_plain:
        gap = checks.gap_to_stock_sampling(model, inputs, samples)
        assert gap < checks.TOLERANCE, f"gap {gap:.1g} to stock sampling"
    checks.assert_any_depths_agree(model, inputs, samples, **settings)
    checks.assert_extends(model, inputs, samples, **settings)
    plain_total = (lambda: checks.plain_media_log_probs(model, inputs, samples).sum()) if is_plain else None
    checks.assert_rescore_and_gradient(model, inputs, samples, plain_total)
    return Finding(
        RIGHT if is_plain else AS_STOCK, checks.decoder_of(model, inputs, **settings) == "TreeRunner"
    )


def judge_apart(model_type: str, family: str) -> Finding:
    """Judge in a child process, since an architecture that did not shrink could use up the machine."""

    def run(results: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        with contextlib.redirect_stdout(None):  # Reformer prints
            finding = judge(model_type, family)
        results.send(finding._replace(detail=" ".join(finding.detail.split())[:300]))

    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run, args=(writer,))
    child.start()
    child.join()
    return reader.recv() if reader.poll() else Finding(FAILED, detail=f"exit status {child.exitcode}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    scores_are_plain(tiny_model("llama"), [[3]])  # so that the children inherit what all of them import

    counts = {family: Counter() for family in args.families}
    for family in args.families:
        for model_type in FAMILIES[family][1]:
            if model_type in args.model_types or not args.model_types:
                verdict, uses_tree, detail = judge_apart(model_type, family)
                counts[family].update({verdict: 1, "use the tree": uses_tree})
                print(
                    f"{family:8}{model_type:30}{verdict:19}{'tree' if uses_tree else '':5}{detail}",
                    flush=True,
                )
    print(f"\ntransformers {transformers.__version__}")
    for family, found in counts.items():
        print(f"{family:8}" + ", ".join(f"{count} {name}" for name, count in found.most_common()))
    return int(any(found[WRONG] or found[FAILED] for found in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
