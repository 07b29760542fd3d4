"""A vLLM server, through its completions API."""

import math
import re
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError, LocationParseError, MaxRetryError

from sbs_decode.errors import EngineError, InputError
from sbs_decode.vllm.backend import Output, check_log_prob_mode

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_CONNECT_TIMEOUT = 10.0
_MAX_PAUSE = 30.0
_MINUS_INFINITY = -9999.0  # as the server writes it in JSON
_MAX_QUOTED = 400
_PROBE_TEXT = "Zwölf naïve quails, 1234 → 東京.\n"


class _WithDeadline(HTTPConnection):
    """urllib3 times each read alone, so a reply that drips would never time out."""

    def getresponse(self) -> Any:
        sock, is_late = self.sock, threading.Event()

        def hang_up() -> None:
            is_late.set()
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(self.timeout, hang_up)  # type: ignore
        timer.daemon = True
        timer.start()
        try:
            return super().getresponse()  # it reads the body too
        finally:
            timer.cancel()
            if is_late.is_set():
                raise TimeoutError


class Server:
    """It talks to the given URL alone: it follows no redirect, and reads no proxy from the environment."""

    in_use = nullcontext

    def __init__(
        self, url: str, model: str | None, api_key: str | None, connections: int, timeout: float, retries: int
    ) -> None:
        self.url = _base_url(url)
        self._path = urllib3.util.parse_url(self.url).path or ""
        self._api_key = (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError("the API key holds a character that cannot be sent in a header")
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        limits = urllib3.Timeout(connect=min(timeout, _CONNECT_TIMEOUT), read=timeout)
        self._pool = urllib3.connection_from_url(
            self.url, maxsize=connections, timeout=limits, headers=headers
        )
        self._pool.ConnectionCls = type("Connection", (_WithDeadline, self._pool.ConnectionCls), {})
        # A request holds its seed, so another try draws the same outputs, however long they are.
        self._retry = urllib3.Retry(
            total=retries,
            allowed_methods=None,
            status_forcelist=_TRANSIENT_STATUSES,
            backoff_factor=0.5,
            backoff_max=min(timeout, _MAX_PAUSE),
            backoff_jitter=0.5,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        # A server that is not there at the start is most likely a wrong URL, and is not waited for.
        listing = self._send("/v1/models", connect=min(retries, 1))
        with self._reading("list of models"):
            cards = {card["id"]: card for card in listing.json()["data"]}
            self.model = self._choose(model, cards)
            base = cards[cards[self.model].get("parent") or self.model]  # an adapter has a parent
            self.checkpoint, self.max_length = str(base["root"]), int(base["max_model_len"])

    def generate(self, prompt: Sequence[int], fields: Mapping[str, Any], probe: bool = True) -> list[Output]:
        ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        response = self._send("/v1/completions", {"model": self.model, "prompt": prompt, **fields, **ids})
        if probe and response.retries and response.retries.history:  # it may be back with other flags
            check_log_prob_mode(partial(self.generate, probe=False))
        with self._reading("completion"):
            choices = {choice["index"]: choice for choice in response.json()["choices"]}
            return [_output(choices[index]) for index in range(fields["n"])]

    def check_tokenizer(self, tokenizer: Any) -> None:
        body = {"model": self.model, "prompt": _PROBE_TEXT, "add_special_tokens": False}
        tokens = None
        with suppress(EngineError), self._reading("tokens"):  # a gateway may pass on only the OpenAI routes
            tokens = self._send("/tokenize", body).json()["tokens"]
        if tokens not in (None, tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)):
            raise InputError(
                f"the tokenizer of {tokenizer.name_or_path!r} is not that of {self.model!r} at {self.url}"
            )

    def cache_config(self) -> dict[str, str]:
        """The settings of its cache, as its metrics show them. They are empty if it hides those."""
        try:
            metrics = self._send("/metrics", total=1).data.decode(errors="replace")
        except EngineError:
            return {}
        labels = "".join(re.findall(r"^vllm:cache_config_info.*", metrics, re.MULTILINE))
        return dict(re.findall(r'(\w+)="([^"]*)"', labels))

    def _send(self, path: str, body: Any = None, **limits: int) -> urllib3.BaseHTTPResponse:
        method, retry = "GET" if body is None else "POST", self._retry.new(**limits)
        try:
            response = self._pool.request(method, self._path + path, json=body, retries=retry, redirect=False)
        except HTTPError as error:
            cause = self._quoted(str(error.reason if isinstance(error, MaxRetryError) else error))
            raise EngineError(f"the server at {self.url} does not answer: {cause}") from None
        if response.status == 200:
            return response
        if response.status in (401, 403):
            problem = "refuses the API key" if self._api_key else "needs an API key: set VLLM_API_KEY"
            raise EngineError(f"the server at {self.url} {problem}")
        detail = response.get_redirect_location() or response.data.decode(errors="replace")
        with suppress(LookupError, TypeError, ValueError):  # a proxy's page lacks this form
            detail = str(response.json()["error"]["message"])
        raise EngineError(
            f"the server at {self.url} answered {path} with status {response.status}: {self._quoted(detail)}"
        )

    def _choose(self, model: str | None, cards: Mapping[str, Any]) -> str:
        """Several names of one model are no choice, but an adapter is."""
        if model is None and len({card.get("root") for card in cards.values()}) == 1:
            return next(iter(cards))
        if model not in cards:  # it may be the name of the checkpoint
            model = next((name for name, card in cards.items() if card.get("root") == model), model)
        if model is None or model not in cards:
            problem = "say which model to use" if model is None else f"there is no model {model!r}"
            raise InputError(f"{problem}: the server at {self.url} has {', '.join(map(repr, cards))}")
        return model

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise EngineError(
                f"the server at {self.url} did not send a {what} as vLLM does: "
                + self._quoted(f"{type(error).__name__}: {error}")
            ) from None

    def _quoted(self, text: str) -> str:
        """Foreign text in one short line. A proxy's error page may repeat the request's headers."""
        text = text.replace(self._api_key, "***") if self._api_key else text
        return " ".join(text.split())[:_MAX_QUOTED]


def _base_url(url: str) -> str:
    try:
        parts = urllib3.util.parse_url(url)
    except LocationParseError:
        parts = urllib3.util.Url()
    # The URL is not quoted, since it may hold a secret.
    if parts.scheme not in ("http", "https") or not parts.host:
        raise InputError("the server's URL must look like http://127.0.0.1:8000")
    if parts.auth or parts.query or parts.fragment:
        raise InputError("the server's URL may not hold a password or a query: put a key in VLLM_API_KEY")
    return parts.url.rstrip("/").removesuffix("/v1")


def _output(choice: Mapping[str, Any]) -> Output:
    log_probs = [
        {
            int(name.removeprefix("token_id:")): -math.inf if value <= _MINUS_INFINITY else value
            for name, value in step.items()
        }
        for step in choice["logprobs"]["top_logprobs"]
    ]
    return Output([*choice["token_ids"]], log_probs)
