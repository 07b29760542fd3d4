"""Decoding with tree attention: one cache per input, on which all of its prefixes are queries."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from sbs_decode.hf import compat
from sbs_decode.hf.engine.padding import rescales_positions
from sbs_decode.hf.engine.positions import position_embedding, shortened
from sbs_decode.hf.engine.prefill import Prefill, cache_parts
from sbs_decode.hf.engine.rows import features_by_row
from sbs_decode.hf.engine.tree_cache import TreeCache
from sbs_decode.search.prefixes import Trie
from sbs_decode.search.table import Array, places

Cache = TypeVar("Cache", bound=TreeCache)

_MOST_ANCESTORS = 256  # in one pass, when a search returns to a path that the cache does not hold

# A step is given these, or can do without them. Any other argument needs the model's own steps.
_KNOWN_ARGUMENTS = {
    "attention_mask",
    "decoder_attention_mask",
    "encoder_outputs",
    "inputs_embeds",
    "logits_to_keep",
    "position_ids",
    "use_cache",
}


def can_use_tree(prefill: Prefill) -> bool:
    """Whether tree attention gives this model's scores."""
    if not prefill.reads or len(prefill.caches) != 1 or prefill.module_state:
        return False
    if compat.has_own_steps(prefill.model) or rescales_positions(prefill.request):
        return False
    given = {name for name, value in prefill.kwargs.items() if value is not None} - prefill.caches.keys()
    positions = prefill.kwargs.get("position_ids")
    if given - _KNOWN_ARGUMENTS - set(compat.media_names()) or (
        positions is not None and positions.ndim != 2
    ):
        return False

    parts = cache_parts(*prefill.caches.values())
    routed = {id(read.layer) for read in prefill.reads.values()}
    if not parts or any(id(layer) not in routed for part in parts for layer in part.layers):
        return False
    # The tree builds its own masks. It knows sliding windows, if the cache does and holds the whole prompt.
    config, layers = prefill.model.config.get_text_config(decoder=True), parts[0].layers
    has_unknown_window = getattr(config, "sliding_window", None) and not any(
        layer.is_sliding for layer in layers
    )
    is_whole = all(layer.keys.shape[2] == parts[0].get_seq_length() for layer in layers)
    return is_whole and not has_unknown_window and not getattr(config, "attention_chunk_size", None)


class TreeRunner(Generic[Cache]):
    """Runs prefixes of any lengths. Each has an entry in the cache, and is a query on those of its path."""

    def __init__(self, prefill: Prefill, cache: Cache) -> None:
        self.prefill, self.model, self.device = prefill, prefill.model, prefill.logits.device
        self.cache = cache
        self._position_embedding = position_embedding(self.model)
        self._sets_positions = self._position_embedding is not None or any(
            read.has_bias for read in prefill.reads.values()
        )
        """Whether each row gets its position or position bias here, whatever length the model is told."""
        self.mixes_depths, self._has_run = True, False  # the first pass shows whether it does
        self._trie: Trie | None = None

    def logits(self, trie: Trie, wanted: Array, live: Array | None) -> tuple[Array, Tensor]:
        if trie is not self._trie:
            self.restart(trie)
        if len(roots := wanted[wanted < len(trie.roots)]):
            return roots, self.prefill.logits[roots.tolist()]
        needed = None if live is None else np.concatenate([wanted, live])
        wanted = self._one_pass_of(trie, wanted)
        parents = trie.parents[wanted]
        parents = parents[(trie.entries[parents] == 0) & (parents >= len(trie.roots))]
        if len(parents) and len(orphaned := parents[places(parents, wanted) < 0]):
            ancestors = np.unique(trie.paths(orphaned))
            ancestors = ancestors[(trie.entries[ancestors] == 0) & (ancestors >= len(trie.roots))]
            while len(ancestors):  # they ascend, so that a parent comes before its children
                rows = self._one_pass_of(trie, ancestors)[:_MOST_ANCESTORS]
                self._run(trie, rows, needed)
                ancestors = np.setdiff1d(ancestors, rows, assume_unique=True)
        return wanted, self._run(trie, wanted, needed)

    def restart(self, trie: Trie | None = None) -> None:
        """Forget all but the prompts."""
        self.cache.clear()
        self._trie = trie

    def arguments_for(self, inputs: Tensor) -> dict[str, Any]:
        """The model's arguments for rows of these inputs, with the position that their paths start from."""
        prefill, cache = self.prefill, self.cache
        prefill.request.adapters.follow(inputs)
        arguments = {cache.name: cache.for_model, "use_cache": True, "return_dict": True}
        if (positions := prefill.kwargs.get("position_ids")) is not None:
            last = positions[:, -1:].to(self.device).expand(cache.batch_size, 1)
            arguments["position_ids"] = last[inputs] - cache.prompt_length
        if prefill.kwargs.get("encoder_outputs") is not None:
            arguments["encoder_outputs"] = features_by_row(
                prefill, "encoder_outputs", inputs, is_unread=True, length=1
            )
        return arguments

    def routed(self) -> AbstractContextManager[None]:
        return self.prefill.router(self.cache.route, needs_masks=False)

    def forward(
        self,
        tokens: Tensor,
        arguments: dict[str, Any],
        entries: Tensor,
        paths: Tensor,
        length: int | Tensor,
        depth_offsets: Tensor | None = None,
    ) -> Tensor:
        """The `routed` pass over one token `[N, 1]` per row, with the other fields of `Queries`."""
        queries = self.cache.queries
        queries.places, queries.prepared = entries, {}
        queries.paths, queries.length, queries.depth_offsets = paths, length, depth_offsets
        # The model hands a 4D mask on as it is, and the route has its own.
        side = "decoder_" if self.model.config.is_encoder_decoder else ""
        arguments = arguments | {
            f"{side}input_ids": tokens,
            f"{side}attention_mask": self.cache.layers[0].keys,
        }
        if "position_ids" in arguments:
            arguments["position_ids"] = arguments["position_ids"] + (
                length if depth_offsets is None else length - depth_offsets[:, None]
            )
        logits = self.model(**arguments).logits[:, -1]
        queries.prepared = {}
        return logits

    def _one_pass_of(self, trie: Trie, prefixes: Array) -> Array:
        lengths = trie.lengths[prefixes]
        return prefixes if self._has_run and self.mixes_depths else prefixes[lengths == lengths.min()]

    def _run(self, trie: Trie, prefixes: Array, live: Array | None) -> Tensor:
        """One pass over the last token of each prefix, whose parent is in the cache or among them."""
        cache, count = self.cache, len(prefixes)
        prefixes = prefixes.take(np.arange(cache.padded_rows(count)), mode="clip")
        if cache.needs_room(trie.inputs[prefixes]):
            self._make_room(trie, prefixes, live)
        lengths = trie.lengths[prefixes]
        fields = np.stack([trie.tokens[prefixes], trie.inputs[prefixes], lengths.max() - lengths])
        tokens, inputs, offsets = torch.from_numpy(fields).to(self.device)
        entries = cache.add(inputs)
        trie.entries[prefixes] = entries.cpu().numpy()
        own = torch.from_numpy(trie.entries[trie.paths(prefixes)[:, 1:]]).to(self.device)
        paths = torch.cat([cache.prompt_paths[inputs], own], 1)

        length, is_mixed, embedding = paths.shape[1] - 1, fields[2].any(), self._position_embedding
        with (
            self.routed(),
            shortened(embedding, length, offsets) if embedding and is_mixed else nullcontext(),
        ):
            arguments = self.arguments_for(inputs)
            logits = self.forward(
                tokens[:, None], arguments, entries, paths, length, offsets if is_mixed else None
            )
        # Any other model that asks for the cache's length puts all rows there.
        self.mixes_depths = self._sets_positions or not cache.queries.was_asked_for_length
        self._has_run = True
        return logits[:count]

    def _make_room(self, trie: Trie, prefixes: Array, live: Array | None) -> None:
        is_kept = trie.entries > 0
        if live is not None:
            is_live = np.zeros_like(is_kept)
            is_live[trie.paths(live)] = True
            is_kept &= is_live
        kept = np.flatnonzero(is_kept)
        inputs, entries = torch.from_numpy(np.stack([trie.inputs[kept], trie.entries[kept]])).to(self.device)
        trie.entries[:] = 0
        trie.entries[kept] = self.cache.make_room(trie.inputs[prefixes], inputs, entries).cpu().numpy()
