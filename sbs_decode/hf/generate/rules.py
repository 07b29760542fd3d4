"""A request's processors and stopping criteria, for prefixes of any lengths."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, TemperatureLogitsWarper

from sbs_decode.hf.generate.callbacks import ON_DEVICE, adapt
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.generate.rows import Rows
from sbs_decode.hf.generate.stock_processors import reads_no_tokens
from sbs_decode.hf.generate.user_callbacks import UserCallback
from sbs_decode.search.prefixes import Trie
from sbs_decode.search.table import Array


class RequestRules:
    """The search applies the temperature, EOS and the length limit itself, without reading whole rows."""

    def __init__(self, request: Request, k: int) -> None:
        self._request, self.processors, self.temperature = request, list(request.processors), 1.0
        if self.processors and type(self.processors[-1]) is TemperatureLogitsWarper:
            self.temperature = self.processors.pop().temperature
        at_eos = [each for each in request.criteria if type(each) is EosTokenCriteria]
        self.eos_tokens = [token for each in at_eos for token in each.eos_token_id.flatten().tolist()]
        criteria = [
            each for each in request.criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria)
        ]
        self.adapted, self.criteria = (
            [adapt(each, request, k) for each in callbacks] for callbacks in (self.processors, criteria)
        )
        self.user_callbacks = [
            each for each in (*self.adapted, *self.criteria) if isinstance(each, UserCallback)
        ]
        readers = [each for each in (*self.processors, *criteria) if not reads_no_tokens(each)]
        self.reads_tokens = bool(readers)
        self.needs_host = bool(self.user_callbacks) or any(type(each) not in ON_DEVICE for each in readers)

    def scores(self, trie: Trie, prefixes: Array, logits: Tensor) -> Tensor:
        if self.adapted:
            rows, logits = Rows(self._request, trie, prefixes), logits.to(self._request.prompts.device)
            for process in self.adapted:
                logits = process(rows, logits)
        return logits

    def finished(self, trie: Trie, prefixes: Array) -> Array:
        verdicts = (trie.tokens[prefixes, None] == self.eos_tokens).any(1)
        if self.criteria:
            distinct, places = np.unique(prefixes, return_inverse=True)
            rows = Rows(self._request, trie, distinct)
            for stops in self.criteria:
                verdicts |= stops(rows, None).bool().cpu().numpy()[places]
        return verdicts

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Refuse at the end a user's callback that kept state, which may also be what a search failed on."""
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        for callback in self.user_callbacks:
            callback.check()
