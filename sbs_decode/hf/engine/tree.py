"""Decoding with tree attention: one cache per input, on which all of its prefixes are queries."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from sbs_decode.core.layouts import Prefix, Prefixes
from sbs_decode.hf import compat
from sbs_decode.hf.engine.padding import rescales_positions
from sbs_decode.hf.engine.positions import position_embedding, shortened
from sbs_decode.hf.engine.prefill import Prefill, cache_parts
from sbs_decode.hf.engine.rows import features_by_row
from sbs_decode.hf.engine.tree_cache import TreeCache

Cache = TypeVar("Cache", bound=TreeCache)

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


class TreeDecoder(Generic[Cache]):
    """Gives the raw next-token logits of prefixes. Empty prefixes start it again from the prefill."""

    _paths: Tensor
    _entries: dict[Prefix, list[int]]
    """For `logits_after`, the path of each prefix seen so far, after its prompt."""

    def __init__(self, prefill: Prefill, tree: Cache) -> None:
        self.prefill, self.model, self.device = prefill, prefill.model, prefill.logits.device
        self.tree = tree
        self._position_embedding = position_embedding(self.model)
        self._sets_positions = self._position_embedding is not None or any(
            read.has_bias for read in prefill.reads.values()
        )
        """Whether each row gets its position or position bias here, whatever length the model is told."""
        self.has_position_per_row = self._sets_positions or "position_ids" in prefill.kwargs
        self.can_mix_depths: bool | None = None  # the first pass shows whether it can
        self.restart()

    def __call__(self, prefixes: Prefixes) -> Tensor:
        """One step of a beam."""
        tree, depth = self.tree, prefixes.tokens.shape[1]
        if depth == 0:
            self.restart()
            return self.prefill.logits.clone()

        tokens, inputs, parents = (each.to(self.device) for each in (prefixes.tokens[:, -1:], *prefixes[1:]))
        entries, paths = tree.add(inputs, self._paths.index_select(0, parents))
        self._paths = torch.cat([paths, entries[:, None]], 1)
        with self.routed():
            return self.forward(
                tokens.contiguous(), self.arguments_for(inputs), entries, self._paths, paths.shape[1]
            )

    def logits_after(self, prefixes: Sequence[Prefix]) -> Tensor:
        """`[N, V]` for prefixes of any lengths. Tokens that an earlier call has seen are not run again."""
        if not self._entries:
            self.restart()
            self._entries = {(index, ()): [] for index in range(self.tree.batch_size)}
        wanted = {prefix for prefix in prefixes if prefix[1]}
        for index, tokens in [*wanted]:
            while (index, tokens := tokens[:-1]) not in self._entries:
                wanted.add((index, tokens))

        logits: dict[Prefix, Tensor] = {(index, ()): row for index, row in enumerate(self.prefill.logits)}
        waiting = sorted(wanted, key=lambda prefix: (len(prefix[1]), prefix))
        while waiting:
            rows = [each for each in waiting if self.can_mix_depths or len(each[1]) == len(waiting[0][1])]
            logits.update(zip(rows, self._expand_prefixes(rows), strict=True))
            waiting = waiting[len(rows) :]
        return torch.stack([logits[prefix] for prefix in prefixes])

    def expand(
        self, tokens: Tensor, inputs: Tensor, entries: Tensor, paths: Tensor, shortfalls: Tensor
    ) -> Tensor:
        """One pass over the last tokens `[N]` of paths whose lengths may differ."""
        embedding, length = self._position_embedding, paths.shape[1] - 1
        with self.routed(), nullcontext() if embedding is None else shortened(embedding, length, shortfalls):
            logits = self.forward(
                tokens[:, None], self.arguments_for(inputs), entries, paths, length, shortfalls
            )
        # Any other model that asks for the cache's length puts all rows there.
        self.can_mix_depths = self._sets_positions or not self.tree.queries.was_asked_for_length
        return logits

    def arguments_for(self, inputs: Tensor) -> dict[str, Any]:
        """The model's arguments for rows of these inputs, with the position that their paths start from."""
        prefill, tree = self.prefill, self.tree
        prefill.request.adapters.follow(inputs)
        arguments = {tree.name: tree.cache, "use_cache": True, "return_dict": True}
        if (positions := prefill.kwargs.get("position_ids")) is not None:
            last = positions[:, -1:].to(self.device).expand(tree.batch_size, 1)
            arguments["position_ids"] = last[inputs] - tree.prompt_length
        if prefill.kwargs.get("encoder_outputs") is not None:
            arguments["encoder_outputs"] = features_by_row(
                prefill, "encoder_outputs", inputs, is_unread=True, length=1
            )
        return arguments

    def routed(self) -> AbstractContextManager[None]:
        return self.prefill.router(self.tree.route, needs_masks=False)

    def forward(
        self,
        tokens: Tensor,
        arguments: dict[str, Any],
        entries: Tensor,
        paths: Tensor,
        length: int | Tensor,
        shortfalls: Tensor | None = None,
    ) -> Tensor:
        """The `routed` pass over one token `[N, 1]` per row, with the other fields of `Queries`."""
        queries = self.tree.queries
        queries.places = self.tree.places(entries)
        queries.paths, queries.length, queries.shortfalls, queries.prepared = paths, length, shortfalls, {}
        # The model hands a 4D mask on as it is, and the route has its own.
        side = "decoder_" if self.model.config.is_encoder_decoder else ""
        arguments = arguments | {
            f"{side}input_ids": tokens,
            f"{side}attention_mask": self.tree.layers[0].keys,
        }
        if "position_ids" in arguments:
            arguments["position_ids"] = arguments["position_ids"] + (
                length if shortfalls is None else length - shortfalls[:, None]
            )
        logits = self.model(**arguments).logits[:, -1]
        queries.prepared = {}
        return logits

    def restart(self) -> None:
        """Forget all but the prompts."""
        self.tree.clear()
        self._paths = self.tree.prompt_paths
        self._entries = {}

    def _expand_prefixes(self, rows: list[Prefix]) -> Tensor:
        """One pass over the last token of each prefix. They come shortest first."""
        tree, longest = self.tree, len(rows[-1][1])
        fields = torch.tensor([(index, ids[-1], longest - len(ids)) for index, ids in rows])
        inputs, tokens, shortfalls = fields.T.contiguous().to(self.device)
        entries, _ = tree.add(inputs)
        for (index, ids), entry in zip(rows, entries.tolist(), strict=True):
            self._entries[index, ids] = [*self._entries[index, ids[:-1]], entry]
        own = torch.tensor([self._entries[row] + [0] * (longest - len(row[1])) for row in rows])
        paths = torch.cat([tree.prompt_paths[inputs], own.to(self.device)], 1)
        return self.expand(tokens, inputs, entries, paths, shortfalls)
