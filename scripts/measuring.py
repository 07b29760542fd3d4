"""What the benchmarks share: the models, and the time and peak memory of a call."""

import argparse
import ctypes
import gc
import math
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

T5, SMOLLM = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"

# The checkpoints' shapes, for machines that cannot download them. T5Config's defaults are t5-small's.
SHAPES = {
    T5: transformers.T5Config(decoder_start_token_id=0),
    SMOLLM: transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        pad_token_id=2,
    ),
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak, above what was in use before the call. NaN on a CPU outside Linux."""


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--random-weights", action="store_true", help="real shapes, and nothing to download")
    return parser


def load(name, args):
    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(SHAPES[name]) if args.random_weights else auto.from_pretrained(name)
    return model.to(args.device, getattr(torch, args.dtype)).eval()


def describe(args):
    where = (
        torch.cuda.get_device_name(args.device)
        if args.device.type == "cuda"
        else f"{torch.get_num_threads()} threads"
    )
    weights = "random" if args.random_weights else "pretrained"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{where}, {args.dtype}, {weights} weights, {versions}"


def seconds(call, device):
    start = time.perf_counter()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def measure(call, device):
    gc.collect()
    before = _reset_peak(device)
    return Cost(seconds(call, device), (_peak(device) - before) / 1e6)


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def _reset_peak(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform != "linux":
        return math.nan
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
