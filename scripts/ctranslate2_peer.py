"""CTranslate2's beam search on t5-small, as a peer in the benchmarks."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch
from measuring import T5, measure
from transformers import AutoTokenizer


def add_option(parser):
    parser.add_argument(
        "--ctranslate2",
        nargs="?",
        const="float32",
        metavar="TYPE",
        help="add that peer, which must be installed, in float32 or a compute type such as int8",
    )


def process():
    """In the caller's process, its OpenMP threads would slow down every later call of torch."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def beam_search(args, sources, k, max_new_tokens, batch_size=0):
    """The cost on lists of token ids. With a `batch_size`, it batches them by length."""
    translator, tokenizer = _load(args.device, args.ctranslate2)
    translate = partial(
        translator.translate_batch,
        [tokenizer.convert_ids_to_tokens(ids) for ids in sources],
        max_batch_size=batch_size,
        beam_size=k,
        num_hypotheses=k,
        length_penalty=0,
        max_decoding_length=max_new_tokens,
    )
    return measure(translate, args.device)


@cache
def _load(device, compute_type):
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(T5).convert(folder, force=True)
        translator = ctranslate2.Translator(
            folder, device.type, compute_type=compute_type, intra_threads=torch.get_num_threads()
        )
    translator.translate_batch([["</s>"]], max_decoding_length=2)
    return translator, AutoTokenizer.from_pretrained(T5)
