"""Time k distinct samples from a vLLM server beside a plain `n=k` request, and beside asking again.

    scripts/vllm_server.sh .venv/bin/python scripts/benchmark_vllm.py

Every method sends all prompts at once. The other two ask for no log-probabilities and set no seed.
"""

import argparse
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import urllib3

import sbs_decode
from sbs_decode.strategies.rounds.search import Search
from sbs_decode.vllm.backend import NEUTRAL

# Model-written openings, from nearly closed questions to free ones.
PROMPTS = [
    *("The capital of Australia is", "Water boils at a temperature of", "The largest planet in the sky is"),
    *("Photosynthesis is the process by which", "A prime number is", "The French word for cheese is"),
    *("The Second World War ended in", "DNA stands for", "To reverse a list in Python,", "def mean(values):"),
    *("SELECT name FROM", "The best way to learn a language is", "To make a good omelette, first"),
    *("My favourite thing about winter is", "Once upon a time, in a harbour town,", "The old clock began to"),
    *("She opened the letter and", "Dear neighbour, I am writing because", "Three tips for sleeping well:"),
    *("The main cause of inflation is", "A good name for a bakery would be", "Cats differ from dogs in that"),
    *("In the year 2200, cities will", "The meeting was cancelled because", "An algorithm is efficient if"),
    *("The moral of the story is that", "Travelling by train is", "The river flooded after"),
    *("One problem with the plan is", "Music helps people to", "The detective noticed that", "Bees make"),
]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.url = options, os.environ["VLLM_URL"]
        self.engine = sbs_decode.VLLM(self.url)
        self.prompts = self.engine.tokenizer(PROMPTS[: options.prompts])["input_ids"]
        key = {"Authorization": f"Bearer {os.environ.get('VLLM_API_KEY')}"}
        self.http = urllib3.PoolManager(maxsize=len(self.prompts), headers=key)

    def ours(self, temperature: float) -> tuple[list[int], list[int], int]:
        """Like the other methods: each prompt's distinct outputs and rounds, and the tokens generated."""
        rounds: Counter[int] = Counter()
        lengths = []
        grow, generate = Search.grow, self.engine.generate

        def counting_rounds(search, size):
            steps, replies = grow(search, size), None
            with suppress(StopIteration):
                while requests := steps.send(replies):
                    rounds[requests[0].input] += 1
                    replies = yield requests

        def counting_tokens(*request):
            outputs = generate(*request)
            lengths.extend(len(output.tokens) for output in outputs)
            return outputs

        settings = {"k": self.options.k, "max_new_tokens": self.options.tokens, "temperature": temperature}
        with (
            mock.patch.object(Search, "grow", counting_rounds),
            mock.patch.object(self.engine, "generate", counting_tokens),
        ):
            samples = sbs_decode.sample(self.engine, self.prompts, seed=0, **settings)
        return samples.valid.sum(1).tolist(), [*rounds.values()], sum(lengths)

    def plain(self, temperature: float) -> tuple[list[int], list[int], int]:
        return self.retrying(temperature, cap=1)

    def retrying(self, temperature: float, cap: int | None = None) -> tuple[list[int], list[int], int]:
        k = self.options.k
        body = NEUTRAL | {"temperature": temperature, "n": k, "max_tokens": self.options.tokens}
        body |= {"ignore_eos": False, "return_token_ids": True}

        def until_distinct(prompt: list[int]) -> tuple[int, int, int]:
            outputs: list[tuple[int, ...]] = []
            while len(set(outputs)) < k and len(outputs) < k * (cap or self.options.cap):
                reply = self.http.request(
                    "POST", f"{self.url}/v1/completions", json=body | {"prompt": prompt}
                )
                outputs += [tuple(choice["token_ids"]) for choice in reply.json()["choices"]]
            return min(k, len(set(outputs))), len(outputs) // k, sum(map(len, outputs))

        with ThreadPoolExecutor(len(self.prompts)) as pool:
            distinct, rounds, tokens = zip(*pool.map(until_distinct, self.prompts), strict=True)
        return [*distinct], [*rounds], sum(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default_runs = ["plain:1", "ours:1", "plain:0.3", "ours:0.3", "plain:0.1", "ours:0.1", "retrying:0.1"]
    parser.add_argument("runs", nargs="*", default=default_runs, metavar="METHOD:TEMPERATURE")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS))
    parser.add_argument("-k", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=16, help="the length limit")
    parser.add_argument("--cap", type=int, default=32, help="the most requests per prompt when retrying")
    options = parser.parse_args()
    benchmark = Benchmark(options)
    sbs_decode.sample(benchmark.engine, benchmark.prompts, k=options.k, max_new_tokens=2)  # to warm up

    print(
        "| Temperature | Method | Seconds | Distinct, mean | Prompts with k | Rounds, mean (most) | Tokens |"
    )
    print("|---" * 7 + "|")
    for run in options.runs:
        method, temperature = run.split(":")
        start = time.perf_counter()
        distinct, rounds, tokens = getattr(benchmark, method)(float(temperature))
        cells = [
            temperature,
            method,
            f"{time.perf_counter() - start:.1f}",
            f"{sum(distinct) / len(distinct):.1f}",
        ]
        cells += [
            distinct.count(options.k),
            f"{sum(rounds) / len(rounds):.1f} ({max(rounds)})",
            f"{tokens:,}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
