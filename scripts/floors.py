"""How far a search on a CPU is from its floors: the rows that it must run, and its matrix products."""

import math
import time
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from torch.profiler import ProfilerActivity, profile

PRODUCTS = {"aten::linear", "aten::addmm", "aten::addmm_", "aten::mm", "aten::mv", "aten::addmv"}
PRODUCTS |= {"aten::mkldnn_linear", "mkldnn::_linear_pointwise", "quantized::linear_dynamic_fp16"}
ATTENTION = {"aten::scaled_dot_product_attention", "aten::_scaled_dot_product_flash_attention_for_cpu"}
ATTENTION |= {"aten::bmm", "aten::baddbmm", "aten::baddbmm_", "aten::softmax"}
ATTENTION |= {"aten::sparse_sampled_addmm", "aten::embedding_bag"}


class Profile(NamedTuple):
    """Seconds of one call under torch's profiler, whose own cost falls mostly to `python`."""

    products: float
    attention: float
    other_operations: float
    python: float


@contextmanager
def counting_rows():
    """A list that gets the rows of each decoding pass. A hook would keep the model from its fast path."""
    from sbs_decode.hf.engine.tree import TreeRunner

    rows, forward = [], TreeRunner.forward

    def counting(self, tokens, *args):
        rows.append(len(tokens))
        return forward(self, tokens, *args)

    with mock.patch.object(TreeRunner, "forward", counting):
        yield rows


def trie_nodes(sequences):
    """The distinct prefixes of one token or more that had to be run, given each input's sequences."""
    return sum(len({tuple(ids[:end]) for ids in each for end in range(1, len(ids))}) for each in sequences)


def profiled(call):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
    # `profiler.events()` builds a tree, which takes minutes for the million operations of a file.
    events = profiler.profiler.kineto_results.events()
    spans = sorted((event.start_ns(), event.end_ns(), event.name()) for event in events)
    # A batched product may loop over plain ones, which then count as attention.
    attention = _covered(span for span in spans if span[2] in ATTENTION)
    both = _covered(span for span in spans if span[2] in ATTENTION or span[2] in PRODUCTS)
    operations = _covered(spans)
    return Profile(both - attention, attention, operations - both, seconds - operations)


def _covered(spans):
    """The seconds that sorted spans cover. Operations call one another, so the spans overlap."""
    total, reached = 0, -math.inf
    for start, end, _ in spans:
        if end > reached:
            total, reached = total + end - max(start, reached), end
    return total / 1e9
