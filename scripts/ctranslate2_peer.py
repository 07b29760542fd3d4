"""CTranslate2's beam search on t5-small, as a peer in the benchmark."""

import math
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import torch
import transformers
from measuring import T5, measure

# Its bfloat16 runs only on a GPU, so on a CPU those who want less than float32 take int8.
COMPUTE_TYPES = {"float32": "float32", "bfloat16": "int8", "float16": "int8"}
BATCH_SIZE = 16


@contextmanager
def searcher(device, instructions=None):
    """A function that gives the cost of a search. It takes the arguments of `_beam_search` after `device`.

    Some processors that have AVX-512 run it faster if its `instructions` are AVX2.
    """
    # In the caller's process, its OpenMP threads would slow down every later call of torch.
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
        converted = process.submit(_convert, folder, instructions)

        def beam_search(*arguments):
            converted.result()
            return process.submit(_beam_search, folder, device, *arguments).result()

        yield beam_search


def _convert(folder, instructions):
    if instructions:
        os.environ.update(CT2_FORCE_CPU_ISA=instructions, ONEDNN_MAX_CPU_ISA=instructions)
    import ctranslate2

    transformers.logging.disable_progress_bar()
    ctranslate2.converters.TransformersConverter(T5).convert(folder, force=True)


def _beam_search(folder, device, compute_type, replicas, sources, k, max_new_tokens):
    translator, tokenizer = _load(folder, device, compute_type, replicas)
    translate = partial(
        translator.translate_batch,
        [tokenizer.convert_ids_to_tokens(ids) for ids in sources],
        max_batch_size=min(BATCH_SIZE, math.ceil(len(sources) / replicas)),  # it sorts them by length
        beam_size=k,
        num_hypotheses=k,
        length_penalty=0,
        max_decoding_length=max_new_tokens,
    )
    return measure(translate, device)


@cache
def _load(folder, device, compute_type, replicas):
    import ctranslate2

    threads = {"inter_threads": replicas, "intra_threads": max(1, torch.get_num_threads() // replicas)}
    translator = ctranslate2.Translator(folder, device.type, compute_type=compute_type, **threads)
    return translator, transformers.AutoTokenizer.from_pretrained(T5)
