"""`VLLM`: what `sample` takes in place of a model."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from sbs_decode.errors import InputError, InputTypeError, PositionLimitError, UnsupportedError
from sbs_decode.search.checks import check_count
from sbs_decode.strategies.rounds.batch import DEFAULT_CONCURRENCY
from sbs_decode.vllm.backend import check_log_prob_mode
from sbs_decode.vllm.in_process import InProcess
from sbs_decode.vllm.server import Server
from sbs_decode.vllm.throttle import throttled


class VLLM:
    """A vLLM server or a `vllm.LLM`, which must report processed log-probabilities.

    Args:
        target: The server's URL, or the `LLM`.
        model: The served model or adapter, if the server has several.
        checkpoint: The Hub name or folder of the model, from which its tokenizer and configs are read, and
            no weights. By default it is the one that the engine names.
        api_key: By default, the environment's `VLLM_API_KEY`.
        concurrency: The most requests that are in flight at once. One request holds up to k sequences.
        timeout: The seconds that the server may take over a whole reply, its wait in the queue included.
            No pause between two tries is longer.
        retries: How often a request is sent again after a timeout, a lost connection or a busy server.
        top_log_probs: How many of each step's likeliest tokens to ask for. More save requests, and take
            longer to send. It has no effect on the distribution.
    """

    def __init__(
        self,
        target: Any,
        *,
        model: str | None = None,
        checkpoint: str | None = None,
        api_key: str | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        timeout: float = 600.0,
        retries: int = 8,
        top_log_probs: int = 8,
    ) -> None:
        check_count("concurrency", concurrency)
        check_count("retries", retries, least=0)
        check_count("top_log_probs", top_log_probs)
        if not 0 < timeout < math.inf:
            raise InputError(f"timeout must be a number of seconds above 0, got {timeout!r}")
        self.concurrency, self.top_log_probs = concurrency, top_log_probs
        self.backend: Server | InProcess
        revision = tokenizer = None
        if isinstance(target, str):
            api_key = os.environ.get("VLLM_API_KEY") if api_key is None else api_key
            self.backend = Server(target, model, api_key, concurrency, timeout, retries)
        elif hasattr(target, "llm_engine"):
            self.backend, tokenizer = InProcess(target), target.get_tokenizer()
            revision = target.llm_engine.model_config.revision
        else:
            raise InputTypeError(f"VLLM takes a URL or a `vllm.LLM`, got a {type(target).__name__}")
        with self.in_use():  # a wrong mode shows before anything is downloaded
            pass

        name = str(checkpoint or self.backend.checkpoint)
        try:
            config, self.generation_config = _load_configs(name, revision)
            self.tokenizer: Any = tokenizer or AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            advice = "" if checkpoint else "; pass its Hub name or a folder on this machine as `checkpoint`"
            raise InputError(f"cannot read the tokenizer and configs of {name!r}{advice}: {error}") from error
        if config.is_encoder_decoder:
            raise UnsupportedError("an encoder-decoder model cannot take a prefix of its output as a prompt")
        self.vocab_size: int = config.get_text_config().vocab_size
        if isinstance(self.backend, Server):
            self.backend.check_tokenizer(self.tokenizer)
            cache_config = self.backend.cache_config()
        else:
            cache_config = target.llm_engine.vllm_config.cache_config.metrics_info()
        self.generate = throttled(self.backend.generate, cache_config)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Stands around requests. It probes first, as a server may have restarted with other flags."""
        with self.backend.in_use():
            check_log_prob_mode(self.backend.generate)
            yield

    def check_prompts(self, prompts: Sequence[list[int]], max_new_tokens: int) -> None:
        vocab_size, room = self.vocab_size, self.backend.max_length - max_new_tokens
        for index, prompt in enumerate(prompts):
            if not 0 <= min(prompt) <= max(prompt) < vocab_size:
                raise InputError(f"input {index} holds a token outside the vocabulary of {vocab_size}")
            if len(prompt) > room:
                raise PositionLimitError(
                    f"vLLM serves {self.backend.max_length} positions, too few for the {len(prompt)} tokens "
                    f"of input {index} and {max_new_tokens} new ones: shorten it or lower `max_new_tokens`"
                )

    def __repr__(self) -> str:
        return f"VLLM({getattr(self.backend, 'url', 'LLM')}, model={self.backend.model!r})"


def _load_configs(name: str, revision: str | None) -> tuple[Any, GenerationConfig]:
    config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    try:
        return config, GenerationConfig.from_pretrained(name, revision=revision or "main")
    except OSError:  # the checkpoint has none, and transformers does the same then
        return config, GenerationConfig.from_model_config(config)
