"""The requests of a search in rounds, as requests to vLLM."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import StopStringCriteria

from sbs_decode.errors import EngineError, InputError
from sbs_decode.strategies.rounds import Continuation, Request
from sbs_decode.strategies.rounds.trie import log_difference, log_sum
from sbs_decode.vllm.backend import BAN, NEUTRAL, Output
from sbs_decode.vllm.engine import VLLM

# vLLM's limits on `logit_bias` and `stop`.
_MAX_BANNED = 1024
_MAX_STOP_STRINGS = 4
_MAX_REDRAWS = 1000


class Continuer:
    """Where a sequence ends is decided here, since vLLM cannot see a stop string that begins in its prompt.
    It is told of the ends only to save work, and is asked for more if it stops early."""

    def __init__(self, engine: VLLM, prompts: Sequence[list[int]], settings: Mapping[str, Any]) -> None:
        self._generate, self._listed, self._prompts = engine.backend.generate, engine.top_log_probs, prompts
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
            first = self._first_token(context, request.banned, seeds)
            return [] if first is None else [self._finished(context, room, first, seeds)]
        if request.prefix and self._end(context[:-1], context[-1:]):
            return [Continuation([], [], [])] * request.n
        if room == 0:
            return [Continuation([], [], [], truncated=True)] * request.n
        outputs = self._ask(context, seeds, n=request.n, max_tokens=room)
        return [self._finished(context, room, self._draw(output), seeds) for output in outputs]

    def _finished(
        self, context: list[int], room: int, draw: Continuation, seeds: random.Random
    ) -> Continuation:
        """The draw, cut or continued to its end."""
        tokens, log_probs, tops = [*draw.tokens], [*draw.log_probs], [*draw.top_log_probs]
        while not (end := self._end(context, tokens)) and len(tokens) < room:
            [output] = self._ask(context + tokens, seeds, n=1, max_tokens=room - len(tokens))
            more = self._draw(output)
            tokens, log_probs, tops = (
                [*tokens, *more.tokens],
                [*log_probs, *more.log_probs],
                [*tops, *more.top_log_probs],
            )
        length = end or room
        return Continuation(
            tokens[:length], log_probs[:length], tops[:length], not end, draw.log_allowed_mass
        )

    def _first_token(
        self, context: list[int], banned: Mapping[int, float], seeds: random.Random
    ) -> Continuation | None:
        """One token that is not banned. A bias would apply at every later step too, so it goes alone."""
        if len(banned) >= self._support:
            return None
        by_rank = sorted(banned, key=banned.__getitem__, reverse=True)
        biased, unbiased = by_rank[:_MAX_BANNED], by_rank[_MAX_BANNED:]
        # The bias comes before top-k, where the banned tokens leave their places to others.
        ban = {"logit_bias": dict.fromkeys(biased, BAN), "top_k": max(0, self._top_k - len(biased))}
        for _ in range(_MAX_REDRAWS):
            [output] = self._ask(context, seeds, n=1, max_tokens=1, **ban)
            if output.tokens[0] not in banned:
                break
        else:
            raise EngineError(f"vLLM can ban {_MAX_BANNED} tokens, too few for this sample: lower k")

        # The reply is renormalised. Its true scale follows from the odds against a token that is known.
        [token], [log_prob], [top], *_ = self._draw(output)
        known = by_rank[-1]
        [pair] = self._generate(
            context, NEUTRAL | {"allowed_token_ids": [token, known], "max_tokens": 1, "logprobs": 2, "n": 1}
        )
        log_odds = (pair.log_probs[0][token] - pair.log_probs[0][known]) / self._temperature
        log_scale = banned[known] + log_odds - log_prob
        top = {
            each: value + log_scale for each, value in top.items() if each not in banned or value == -math.inf
        }
        log_mass = log_difference(log_scale, log_sum([banned[each] for each in unbiased]))
        return Continuation([token], [log_prob + log_scale], [top], log_allowed_mass=log_mass)

    def _ask(self, context: list[int], seeds: random.Random, **parameters: Any) -> list[Output]:
        # vLLM gives the n outputs of a request the seeds that follow its own.
        outputs = self._generate(context, self._parameters | parameters | {"seed": seeds.getrandbits(62)})
        if not all(output.tokens for output in outputs):
            raise EngineError("vLLM aborted a request before its first token")
        return outputs

    def _draw(self, output: Output) -> Continuation:
        log_probs, tops = [], []
        for token, step in zip(*output, strict=True):
            log_probs.append(step[token])
            # The token that was drawn is an extra entry if it is not among the likeliest.
            is_extra = len(step) > self._listed
            tops.append({each: value for each, value in step.items() if each != token} if is_extra else step)
        return Continuation(output.tokens, log_probs, tops)

    def _end(self, context: list[int], tokens: list[int]) -> int | None:
        """How many of the tokens there are up to the first EOS or the end of the first stop string."""
        is_end = [token in self._ends for token in tokens]
        if self._stops is not None:
            width, nothing = self._stops.maximum_token_len, len(self._stops.embedding_vec) - 1
            padded = ([nothing] * width + context[-width:] + tokens)[-(len(tokens) + width - 1) :]
            stops = self._stops(torch.tensor(padded).unfold(0, width, 1), None).tolist()
            is_end = [eos or stop for eos, stop in zip(is_end, stops, strict=True)]
        return is_end.index(True) + 1 if any(is_end) else None
