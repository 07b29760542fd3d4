"""vLLM's plain sampling with n = k on SmolLM2, as a peer in the benchmark.

vLLM needs a torch of its own, so this file also runs as a worker in vLLM's environment. The engine lives in
that one process. A server's scheduler would spin on a core, both while vLLM decodes and while we do.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

# The k samples share only whole blocks of the prompt, and the default on a CPU is 128 tokens.
BLOCK_SIZE = 32


@contextmanager
def sampler(venv, model, dtype, threads, instructions):
    """A function that gives vLLM's seconds for a prompt's ids, k, the temperature and the length limit."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": str(venv / "lib" / "libiomp5.so"),
        "OMP_NUM_THREADS": str(threads),
        "KMP_BLOCKTIME": "5",  # as vLLM sets it for its own workers
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(venv / f"cache-{instructions}"),  # it holds compiled kernels
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command, pipe = [venv / "bin" / "python", Path(__file__), model, dtype], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as worker:
        _reply(worker)
        yield partial(_ask, worker)


def _ask(worker, prompt, k, temperature, max_new_tokens):
    sampling = {"n": k, "temperature": temperature, "max_tokens": max_new_tokens}
    print(json.dumps([prompt, sampling]), file=worker.stdin, flush=True)
    return _reply(worker)


def _reply(worker):
    if not (line := worker.stdout.readline()):
        raise RuntimeError("vLLM stopped with the error above")
    return json.loads(line)


def _work(model, dtype):
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to standard output
    import torch

    if torch.backends.cpu.get_cpu_capability() == "AVX2":  # vLLM has no variable that turns AVX-512 off
        torch.cpu._is_avx512_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    from vllm import LLM, SamplingParams

    engine = LLM(model, dtype=dtype, max_model_len=1024, block_size=BLOCK_SIZE, generation_config="vllm")
    print(json.dumps("ready"), file=replies)
    for line in sys.stdin:
        prompt, sampling = json.loads(line)
        engine.reset_prefix_cache()
        start = time.perf_counter()
        settings = SamplingParams(detokenize=False, **sampling)
        engine.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)
        print(json.dumps(time.perf_counter() - start), file=replies)


if __name__ == "__main__":
    _work(*sys.argv[1:])
