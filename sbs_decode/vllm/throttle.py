"""Keeps a CPU build of vLLM from splitting the prefill of a seeded request, which kills it.

After a partial prefill, vLLM rewinds the request's generator with `set_offset`, which a CPU generator lacks.
A prefill is split when a step has more tokens than its budget, or when a full cache has evicted a sequence.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from sbs_decode.vllm.backend import Generate, Output

_CPU_BLOCK_SIZE = 128
_BUDGET = 2048 - 128  # vLLM's tokens per step on a CPU, less room for probes


def throttled(generate: Generate, cache_config: Mapping[str, str]) -> Generate:
    """vLLM does not name its device, so a CPU is known by the size that it gives its cache blocks."""
    blocks = cache_config.get("block_size"), cache_config.get("user_specified_block_size")
    if blocks != (str(_CPU_BLOCK_SIZE), "False"):
        return generate
    cache_size = _CPU_BLOCK_SIZE * int(cache_config["num_gpu_blocks"])
    turn, free = threading.Lock(), threading.Semaphore(_BUDGET)

    def send(prompt: Sequence[int], parameters: Mapping[str, Any], cost: int) -> list[Output]:
        with turn:
            for _ in range(cost):
                free.acquire()
        try:
            return generate(prompt, parameters)
        finally:
            free.release(cost)

    def in_parts(prompt: Sequence[int], parameters: Mapping[str, Any]) -> list[Output]:
        if len(prompt) > _BUDGET:  # it is split even when it is alone
            return send(prompt, {**parameters, "seed": None}, _BUDGET)
        # A sequence costs its share of a step or of the cache, whichever is larger.
        cached = len(prompt) + parameters["max_tokens"] + 2 * _CPU_BLOCK_SIZE
        cost = max(len(prompt), min(_BUDGET, _BUDGET * cached // cache_size + 1))
        n, seed, most, outputs = parameters["n"], parameters.get("seed"), _BUDGET // cost, []
        for start in range(0, n, most):  # vLLM gives output i the seed + i, so the parts draw the same
            part = {**parameters, "n": min(most, n - start), "seed": None if seed is None else seed + start}
            outputs += send(prompt, part, cost * part["n"])
        return outputs

    return in_parts
