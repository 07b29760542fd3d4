"""What a server and an engine in the process have in common."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from sbs_decode.errors import InputError

# vLLM takes a setting that a request leaves out from the checkpoint or from its own command line.
NEUTRAL: dict[str, Any] = {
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


class Output(NamedTuple):
    tokens: list[int]
    log_probs: list[dict[int, float]]
    """For each step, those of the token drawn and of the likeliest ones."""


class Backend(Protocol):
    model: str
    """The name under which the model is served."""
    checkpoint: str
    """Where the engine loaded it from."""
    max_length: int
    """The most tokens that a prompt and its output may have together."""

    def generate(self, prompt: Sequence[int], parameters: Mapping[str, Any]) -> list[Output]:
        """The outputs of one request, under fields of vLLM's `SamplingParams`. It is safe across threads."""

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Refuse a tokenizer that is not the engine's."""

    def in_use(self) -> AbstractContextManager[None]:
        """Stands around calls of `generate`. Requests that are left over at its end may be given up."""


def check_log_prob_mode(generate: Any) -> None:
    """Refuse an engine that does not report the distribution that it samples, or that cannot ban tokens.

    With two tokens allowed and one of them banned, the other has a log-probability of 0, whatever its bias.
    """
    probe = {
        "allowed_token_ids": [0, 1],
        "logit_bias": {0: BAN, 1: 1.0},
        "max_tokens": 1,
        "logprobs": 2,
        "n": 1,
    }
    [output] = generate([0], NEUTRAL | probe)
    log_probs = output.log_probs[0]
    if not (abs(log_probs.get(1, 1.0)) < 1e-6 and log_probs.get(0, 0.0) < BAN / 5):
        raise InputError(
            "vLLM does not report the log-probabilities that it samples from: start the server with "
            '`--logprobs-mode processed_logprobs`, or pass `logprobs_mode="processed_logprobs"` to `LLM`'
        )
