"""The requests of a search in rounds, as requests to vLLM."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import StopStringCriteria

from sbs_decode.errors import EngineError, InputError
from sbs_decode.strategies.rounds import Continuation, Request
from sbs_decode.strategies.rounds.trie import log_difference, log_sum
from sbs_decode.vllm.backend import BAN, NEUTRAL, Output, check_output
from sbs_decode.vllm.engine import VLLM

# vLLM's limits on `logit_bias` and `stop`.
_MAX_BANNED = 1024
_MAX_STOP_STRINGS = 4
_MAX_REDRAWS = 1000
_TIE = 0.01  # more than float32's rounding of a log-probability at the lowest temperature


class _Step(NamedTuple):
    token: int
    log_prob: float
    top: dict[int, float]


class Continuer:
    """Where a sequence ends is decided here, since vLLM cannot see a stop string that begins in its prompt.
    It is told of the ends only to save work, and is asked for more if it stops early."""

    def __init__(self, engine: VLLM, prompts: Sequence[list[int]], settings: Mapping[str, Any]) -> None:
        self._engine, self._listed, self._prompts = engine, engine.top_log_probs, prompts
        self._limit, self._ends = settings["max_new_tokens"], set(settings["eos_token_id"])
        self._temperature, self._top_k = settings["temperature"], settings.get("top_k", 0)
        self._support = min(self._top_k or engine.vocab_size, engine.vocab_size)
        stops = settings.get("stop_strings") or []
        try:
            self._stops = StopStringCriteria(engine.tokenizer, stops) if stops else None
        except ValueError as error:
            raise InputError(f"the model has no tokens that spell the stop strings {stops!r}") from error
        self._parameters = NEUTRAL | {
            "temperature": self._temperature,
            "top_k": self._top_k,
            "logprobs": self._listed,
            "stop_token_ids": settings["eos_token_id"],
            "stop": stops[:_MAX_STOP_STRINGS],
        }

    def __call__(self, request: Request) -> list[Continuation]:
        prompt = self._prompts[request.input]
        context, room = [*prompt, *request.prefix], self._limit - len(request.prefix)
        seeds = random.Random(request.seed)
        if request.banned:
            first = self._first_step(context, request.banned, seeds)
            return [self._finished(context, room, seeds, *first)] if first else []
        if request.prefix and self._end(context[:-1], context[-1:]):
            return [Continuation([], [], [])] * request.n
        if room == 0:
            return [Continuation([], [], [], truncated=True)] * request.n
        draws = self._draw(context, seeds, n=request.n, max_tokens=room)
        return [self._finished(context, room, seeds, steps) for steps in draws]

    def _finished(
        self, context: list[int], room: int, seeds: random.Random, steps: list[_Step], log_mass: float = 0.0
    ) -> Continuation:
        """The steps, cut or continued to their end."""
        while not (end := self._end(context, drawn := [step.token for step in steps])) and len(steps) < room:
            steps += self._draw(context + drawn, seeds, max_tokens=room - len(steps))[0]
        tokens, log_probs, tops = zip(*steps[: end or room], strict=True)
        return Continuation(tokens, log_probs, tops, not end, log_mass)

    def _first_step(
        self, context: list[int], banned: Mapping[int, float], seeds: random.Random
    ) -> tuple[list[_Step], float] | None:
        """One step to a token that is not banned, and the log of the mass of all such tokens.

        A bias would apply at every later step too, so this one goes alone. It comes before top-k, so k is
        lowered by the number of biased tokens. That could drop tokens that tie with a biased one at the cut.
        So the least likely ones stay unbiased, until a reply shows that no allowed token is as likely.
        """
        by_rank = sorted(banned, key=banned.__getitem__, reverse=True)
        known = by_rank[-1]
        tied = [each for each in banned.values() if self._top_k and each < banned[known] + _TIE]
        for _ in range(_MAX_REDRAWS):
            if len(banned) - len(tied) >= self._support:
                return None
            biased = by_rank[: min(len(banned) - len(tied), _MAX_BANNED)]
            ban = {"logit_bias": dict.fromkeys(biased, BAN), "top_k": max(0, self._top_k - len(biased))}
            [[(token, log_prob, top), *_]] = self._draw(context, seeds, max_tokens=1, **ban)
            if token not in banned:
                break
            # There is no room for half a further token of that probability.
            if log_sum([*tied, banned[known] - math.log(2)]) + log_prob - banned[token] > 0:
                tied = []
        else:
            raise EngineError(f"vLLM can ban {_MAX_BANNED} tokens, too few for this sample: lower k")

        # The reply is renormalised. Its true scale follows from the odds against a token that is known.
        [pair] = self._ask(
            context, NEUTRAL | {"allowed_token_ids": [token, known], "max_tokens": 1, "logprobs": 2}
        )
        log_odds = pair.log_probs[0].get(token, math.nan) - pair.log_probs[0].get(known, math.nan)
        if not math.isfinite(log_odds):
            raise EngineError(f"vLLM sent an impossible reply: it rules out token {token} or {known} now")
        log_scale = banned[known] + log_odds / self._temperature - log_prob
        top = {
            each: value + log_scale for each, value in top.items() if each not in banned or value == -math.inf
        }
        log_unbiased = log_sum([banned[each] for each in by_rank[len(biased) :]])
        return [_Step(token, log_prob + log_scale, top)], log_difference(log_scale, log_unbiased)

    def _draw(self, context: list[int], seeds: random.Random, **parameters: Any) -> list[list[_Step]]:
        # vLLM gives the n outputs of a request the seeds that follow its own.
        outputs = self._ask(context, self._parameters | parameters | {"seed": seeds.getrandbits(62)})
        return [[*map(self._step, *output)] for output in outputs]

    def _ask(self, context: list[int], parameters: dict[str, Any]) -> list[Output]:
        outputs = self._engine.generate(context, parameters)
        for output in outputs:
            check_output(output, self._engine.vocab_size)
        return outputs

    def _step(self, token: int, listed: dict[int, float]) -> _Step:
        # The token that was drawn is an extra entry if it is not among the likeliest.
        log_prob = listed.pop(token) if len(listed) > self._listed else listed[token]
        return _Step(token, log_prob, listed)

    def _end(self, context: list[int], tokens: list[int]) -> int | None:
        """How many of the tokens there are up to the first EOS or the end of the first stop string."""
        is_end = [token in self._ends for token in tokens]
        if self._stops is not None:
            width, nothing = self._stops.maximum_token_len, len(self._stops.embedding_vec) - 1
            padded = ([nothing] * width + context[-width:] + tokens)[-(len(tokens) + width - 1) :]
            stops = self._stops(torch.tensor(padded).unfold(0, width, 1), None).tolist()
            is_end = [eos or stop for eos, stop in zip(is_end, stops, strict=True)]
        return is_end.index(True) + 1 if any(is_end) else None
