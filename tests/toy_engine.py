"""An engine that only continues prefixes, over a chain that is small enough to enumerate."""

import math
import random
from contextlib import suppress

import torch
from toys import EOS

from sbs_decode.strategies.rounds import Continuation


class ToyEngine:
    """The chain of `toys.markov_model`. It lists `listed` tokens per step, and rounds them to `dtype`."""

    def __init__(self, logits, max_length, temperature=1.0, listed=2, dtype=torch.float64):
        self.table = (logits / temperature).to(dtype).log_softmax(-1).tolist()
        self.max_length, self.listed, self.requests = max_length, listed, []

    def __call__(self, request):
        self.requests.append(request)
        generator = random.Random(request.seed)
        draws = [self._draw(request.prefix, request.banned, generator) for _ in range(request.n)]
        return [] if None in draws else draws

    def run(self, rounds):
        """Answer a search's rounds. Returns the number of requests in each."""
        sizes, replies = [], None
        with suppress(StopIteration):
            while True:
                replies = [*map(self, rounds.send(replies))]
                sizes.append(len(replies))
        return sizes

    def _draw(self, prefix, banned, generator):
        sequence, log_probs, tops, log_mass = [*prefix], [], [], 0.0
        while sequence[-1:] != [EOS] and len(sequence) < self.max_length:
            row = self.table[sequence[-1] if sequence else -1]
            allowed = sorted(set(range(len(row))) - set(banned), key=lambda token: -row[token])
            if not allowed or (largest := row[allowed[0]]) == -math.inf:
                return None
            shares = [math.exp(row[token] - largest) for token in allowed]
            if banned:
                log_mass, banned = largest + math.log(sum(shares)), ()
            sequence += generator.choices(allowed, shares)
            log_probs.append(row[sequence[-1]])
            tops.append({token: row[token] for token in allowed[: self.listed]})
        return Continuation(sequence[len(prefix) :], log_probs, tops, sequence[-1] != EOS, log_mass)
