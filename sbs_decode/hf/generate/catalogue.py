"""Hold a request to the items of a catalogue, with one integer as each prefix's state."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, InfNanRemoveLogitsProcessor, MaxLengthCriteria

from sbs_decode.errors import GrammarError
from sbs_decode.grammars.catalogue import Catalogue
from sbs_decode.hf.generate.request import Request, token_ids
from sbs_decode.hf.generate.rows import Rows
from sbs_decode.search.engine import Runner
from sbs_decode.search.prefixes import Trie
from sbs_decode.search.table import Array, places


class CatalogueConstraint:
    """`masked` is a processor that never waits for a device, and the other methods make a `Constraint`.

    Only one EOS may follow an item, or a sample could hold that item twice.
    """

    def __init__(self, catalogue: Catalogue, request: Request, is_conditional: bool) -> None:
        self._catalogue, self._start = catalogue, request.prompts.shape[1]
        self._eos_tokens = token_ids(request.config.eos_token_id)
        _check(catalogue, request, self._eos_tokens, is_conditional)

    def masked(self, rows: Rows, scores: Tensor) -> Tensor:
        nodes = self._catalogue.nodes(rows.ids[:, self._start :], rows.ends[:, 0] - self._start)
        depths = slice(rows.lengths.min() - self._start, rows.lengths.max() - self._start + 1)
        return scores.masked_fill_(~self._allowed(nodes, scores.shape[1], depths), -math.inf)

    def start(self, index: int) -> int:
        return 0

    def advance(self, state: int, token: int) -> int:
        return int(self._catalogue.children(*torch.tensor([[state], [token]], device="cpu")))

    def states(self, trie: Trie, prefixes: Array) -> Array:
        tokens, lengths = trie.tokens[trie.paths(prefixes)[:, 1:]], trie.lengths[prefixes]
        return self._catalogue.nodes(torch.from_numpy(tokens), torch.from_numpy(lengths)).numpy()

    def allowed(self, states: Sequence[int], vocab_size: int) -> Tensor:
        return self._allowed(torch.from_numpy(np.asarray(states)), vocab_size, slice(None))

    def is_complete(self, state: int) -> bool:
        return self._catalogue.may_end(state)

    def has_choices(self, trie: Trie, prefixes: Array) -> Array:
        return self._catalogue.has_choices[self.states(trie, prefixes)]

    def _allowed(self, nodes: Tensor, vocab_size: int, depths: slice) -> Tensor:
        if (token := self._catalogue.largest_token) >= vocab_size:
            raise GrammarError(f"the catalogue holds the id {token}, and the model has {vocab_size} tokens")
        allowed = self._catalogue.next_tokens(nodes, vocab_size, depths)
        for token in self._eos_tokens[:1]:
            allowed[:, token : token + 1] |= self._catalogue.indices(nodes)[:, None] >= 0
        return allowed


class SkippingRunner:
    """Spares the model each prefix that leads to one item only. Under the mask, any logits give that item."""

    def __init__(self, runner: Runner, mask: CatalogueConstraint, example_logits: Tensor) -> None:
        self._runner, self._mask, self._no_logits = runner, mask, example_logits[:0]

    @property
    def mixes_depths(self) -> bool:
        return self._runner.mixes_depths

    def logits(self, trie: Trie, wanted: Array, live: Array | None) -> tuple[Array, Tensor]:
        needs_model, taken, logits = self._mask.has_choices(trie, wanted), wanted[:0], self._no_logits
        if needs_model.all():
            return self._runner.logits(trie, wanted, live)
        if needs_model.any():
            taken, logits = self._runner.logits(trie, wanted[needs_model], live)
        order = wanted[~needs_model | np.isin(wanted, taken)]
        rows = torch.from_numpy(places(taken, order)).to(logits.device)
        return order, logits.new_zeros(len(order), logits.shape[1]).index_copy_(0, rows, logits)


def _check(catalogue: Catalogue, request: Request, eos_tokens: list[int], is_conditional: bool) -> None:
    """Refuse the settings under which a row could be anything but a whole item."""
    config, limit = request.config, request.max_new_tokens
    if len(inside := np.intersect1d(catalogue.inner_tokens, eos_tokens)):
        raise GrammarError(
            f"an item of the catalogue goes on after the id {inside[0]}, which is the model's EOS: leave out "
            "any padding, shift the codes past the special tokens, or pass another `eos_token_id`"
        )
    needs_eos = not np.isin(catalogue.last_tokens, eos_tokens).all()
    if limit < (needed := catalogue.longest + (needs_eos and config.forced_eos_token_id is not None)):
        raise GrammarError(f"the catalogue needs `max_new_tokens` of at least {needed}, got {limit}")
    if needs_eos and catalogue.shortest < limit:
        if not eos_tokens:
            raise GrammarError(
                "the model has no EOS to follow an item: pass `eos_token_id`, or for items of one length "
                "pass that as `max_new_tokens`"
            )
        if len({*eos_tokens}) > 1 and (is_conditional or catalogue.has_nested_items):
            raise GrammarError(
                f"an item's probability depends on which of the model's EOS tokens {eos_tokens} follows it: "
                "pass one of them as `eos_token_id`"
            )
    others = {*map(type, request.criteria)} - {EosTokenCriteria, MaxLengthCriteria}
    if others and not is_conditional:
        raise GrammarError("an item ends by itself, and a stop string or criterion could cut it: pass none")
    if InfNanRemoveLogitsProcessor in map(type, request.processors) and not is_conditional:
        raise GrammarError("the catalogue's mask would be undone: pass `remove_invalid_values=False`")
    forced = token_ids(config.forced_bos_token_id) * (request.prompts.shape[1] == 1)
    if forced and catalogue.first_tokens.tolist() != forced:
        raise GrammarError(
            f"the model is made to write the id {forced[0]} first: begin every item with it, or pass "
            "`forced_bos_token_id=None`"
        )
