"""The settings in which each peer runs a workload."""

import math
from functools import partial

import ctranslate2_peer
import torch
import vllm_peer
from measuring import SMOLLM, T5, Cost


class CTranslate2:
    def __init__(self, stack, device, instructions):
        self.search = stack.enter_context(ctranslate2_peer.searcher(device, instructions))
        self.suffix = f", {instructions}" if instructions else ""
        self.cores = torch.get_num_threads() if device.type == "cpu" else 1

    def settings(self, workload, dtype):
        compute_type = ctranslate2_peer.COMPUTE_TYPES[dtype]
        for replicas in {1, min(self.cores, workload.sentences)} if workload.model == T5 else ():
            name = f"CTranslate2 {compute_type}{self.suffix}" + f", {replicas} replicas" * (replicas > 1)
            yield name, partial(self.run, compute_type, replicas)

    def run(self, compute_type, replicas, workload, ids):
        return self.search(compute_type, replicas, ids, workload.k, workload.max_new_tokens)


class Vllm:
    def __init__(self, stack, venv, dtype):
        processor = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
        self.sample = stack.enter_context(vllm_peer.sampler(venv, SMOLLM, dtype, *processor))
        self.name = f"vLLM {dtype}"

    def settings(self, workload, dtype):
        if workload.model == SMOLLM and dtype == "bfloat16":
            yield self.name, self.run

    def run(self, workload, ids):
        return Cost(self.sample(*ids, workload.k, workload.temperature, workload.max_new_tokens), math.nan)
