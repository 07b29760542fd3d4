"""What a server and an engine in the process have in common."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sbs_decode.errors import EngineError, InputError

# vLLM takes a setting that a request leaves out from the checkpoint or from its own command line.
NEUTRAL: dict[str, Any] = {
    "n": 1,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_tokens": 0,
    "watermarking": False,
    "ignore_eos": True,
    "skip_special_tokens": False,
}
BAN = -100.0
"""The lowest `logit_bias` that vLLM takes."""
_LEAST_LOG_PROB = -104.0  # float32 holds no smaller probability, so such a token is never drawn
_ROUNDING = 1e-3


class Output(NamedTuple):
    tokens: list[int]
    log_probs: list[dict[int, float]]
    """For each step, those of the token drawn and of the likeliest ones."""


Generate = Callable[[Sequence[int], Mapping[str, Any]], list[Output]]
"""The outputs of a prompt under fields of vLLM's `SamplingParams`. It is safe across threads."""


def check_output(output: Output, vocab_size: int) -> None:
    """Refuse an output that no distribution could have given."""
    if not 0 < len(output.tokens) == len(output.log_probs):
        raise EngineError("vLLM sent an output without its tokens or their log-probabilities")
    for token, step in zip(*output, strict=True):
        total = sum(math.exp(min(each, 1.0)) for each in step.values())  # NaN stays NaN
        least = 1 - _ROUNDING if -math.inf in step.values() else 0  # then all possible tokens are listed
        are_tokens = all(type(each) is int and 0 <= each < vocab_size for each in (token, *step))
        if not (
            are_tokens and step.get(token, -math.inf) > _LEAST_LOG_PROB and least <= total < 1 + _ROUNDING
        ):
            raise EngineError(f"vLLM sent an impossible reply: token {token} with log-probabilities {step}")


def check_log_prob_mode(generate: Generate) -> None:
    """Refuse an engine that does not report the distribution that it samples, or that cannot ban tokens.

    With two tokens allowed and one of them banned, the other has a log-probability of 0, whatever its bias.
    """
    probe = {"allowed_token_ids": [0, 1], "logit_bias": {0: BAN, 1: 1.0}, "max_tokens": 1, "logprobs": 2}
    [output] = generate([0], NEUTRAL | probe)
    log_probs = next(iter(output.log_probs), {})
    if not (abs(log_probs.get(1, 1.0)) < 1e-6 and log_probs.get(0, 0.0) < BAN / 5):
        raise InputError(
            "vLLM does not report the log-probabilities that it samples from: start the server with "
            '`--logprobs-mode processed_logprobs`, or pass `logprobs_mode="processed_logprobs"` to `LLM`'
        )
