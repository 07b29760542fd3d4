"""Decoding with tree attention: one cache per input, on which all of its prefixes are queries."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.layouts import Prefix, Prefixes
from sbs_decode.hf import compat
from sbs_decode.hf.engine.groups import FullGrid
from sbs_decode.hf.engine.padding import rescales_positions
from sbs_decode.hf.engine.prefill import Prefill, cache_parts
from sbs_decode.hf.engine.rows import features_by_row
from sbs_decode.hf.engine.tree_cache import TreeCache, bucket
from sbs_decode.hf.generate.settings import compute_dtype

_MAX_ROWS_ON_CPU = 32
_MAX_ROWS_ON_ACCELERATOR = 256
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


def is_tree_faster(prefill: Prefill, rows_per_input: int) -> bool:
    """Each query meets the entries of all its input's rows, so the work is quadratic in their number."""
    if not prefill.logits.is_cpu:
        return rows_per_input <= _MAX_ROWS_ON_ACCELERATOR
    # A CPU attends to single queries quickly only in full precision. There the gain is in sharing a prompt.
    request = prefill.request
    is_mostly_prompt = rows_per_input * request.max_new_tokens <= 4 * request.prompt_length
    is_half = compute_dtype(prefill.model).itemsize < 4
    return rows_per_input <= _MAX_ROWS_ON_CPU and (is_half or is_mostly_prompt)


class TreeDecoder:
    """Gives the raw next-token logits of prefixes. Empty prefixes start it again from the prefill.

    With `is_static` it must be given every slot of a beam, and it never waits for the device between the
    few times that its cache grows.
    """

    def __init__(self, prefill: Prefill, is_static: bool = False) -> None:
        self.prefill, self.model, self.device = prefill, prefill.model, prefill.logits.device
        self.tree = TreeCache(prefill, is_static)
        self._has_relative_positions = any(read.has_bias for read in prefill.reads.values())
        self._can_mix_depths: bool | None = None  # known after one pass
        self._positions = prefill.kwargs.get("position_ids")
        if self._positions is not None:  # of each input's first new token, less its place in a path
            self._positions = (
                self._positions[:, -1].to(self.device).expand(prefill.batch_size) - self.tree.prompt_length
            )
        self._paths = self.tree.prompt_paths
        self._entries: dict[Prefix, list[int]] = {}

    def __call__(self, prefixes: Prefixes) -> Tensor:
        """One step of a beam."""
        tree, depth = self.tree, prefixes.tokens.shape[1]
        if depth == 0:
            self._restart()
            return self.prefill.logits.clone()

        inputs, parents = prefixes.inputs.to(self.device), prefixes.parents.to(self.device)
        if not tree.is_static:
            self._groups = tree.group(inputs)
        elif depth == 1:
            self._groups = FullGrid(tree.batch_size, len(inputs) // tree.batch_size, self.device)
        length = tree.prompt_length + depth - 1
        paths = tree.compact(self._groups, self._paths.index_select(0, parents), depth)
        if length == paths.shape[1]:
            paths = F.pad(paths, (0, (bucket(length + 1) if tree.is_static else length + 16) - length))
        paths[:, length] = tree.allocate(self._groups)
        self._paths = paths
        tree.aim(paths, length)
        return self._forward(prefixes.tokens[:, -1:].to(self.device), inputs, length)

    def logits_after(self, prefixes: Sequence[Prefix]) -> Tensor:
        """`[N, V]` for prefixes of any lengths. Tokens that an earlier call has seen are not run again."""
        if not self._entries:
            self._restart()
            self._entries = {(index, ()): [] for index in range(self.tree.batch_size)}
        wanted = {prefix for prefix in prefixes if prefix[1]}
        for index, tokens in [*wanted]:
            while (index, tokens := tokens[:-1]) not in self._entries:
                wanted.add((index, tokens))

        logits: dict[Prefix, Tensor] = {(index, ()): row for index, row in enumerate(self.prefill.logits)}
        levels = [
            [*level]
            for _, level in groupby(
                sorted(wanted, key=lambda each: (len(each[1]), each)), lambda each: len(each[1])
            )
        ]
        while levels:
            count = len(levels) if self._can_mix_depths else 1
            rows, levels = [prefix for level in levels[:count] for prefix in level], levels[count:]
            logits.update(zip(rows, self._expand(rows), strict=True))
        return torch.stack([logits[prefix] for prefix in prefixes])

    def _restart(self) -> None:
        self.tree.clear()
        self._paths, self._entries = self.tree.prompt_paths, {}

    def _expand(self, rows: list[Prefix]) -> Tensor:
        """One pass over the last token of each prefix. A prefix must come after any of its ancestors."""
        tree, longest = self.tree, len(rows[-1][1])
        inputs, tokens, depths = (
            torch.tensor([(index, ids[-1], len(ids)) for index, ids in rows]).to(self.device).T
        )
        groups = tree.group(inputs)
        tree.make_room(groups)
        for (index, ids), entry in zip(rows, tree.allocate(groups).tolist(), strict=True):
            self._entries[index, ids] = [*self._entries[index, ids[:-1]], entry]
        own = torch.tensor([self._entries[row] + [0] * (longest - len(row[1])) for row in rows]).to(
            self.device
        )
        tree.aim(
            torch.cat([tree.prompt_paths[inputs], own], 1), tree.prompt_length + longest - 1, longest - depths
        )
        return self._forward(tokens[:, None], inputs, tree.prompt_length + depths - 1)

    def _forward(self, tokens: Tensor, inputs: Tensor, places: int | Tensor) -> Tensor:
        """The model's pass over one token `[N, 1]` per row, which stands at `places` in its path."""
        prefill, tree = self.prefill, self.tree
        # The model hands a 4D mask on as it is, and the route has its own.
        side = "decoder_" if self.model.config.is_encoder_decoder else ""
        arguments: dict[str, Any] = {
            f"{side}input_ids": tokens.contiguous(),
            f"{side}attention_mask": tree.placeholder,
        }
        arguments |= {tree.name: tree.cache, "use_cache": True, "return_dict": True}
        if self._positions is not None:
            arguments["position_ids"] = (self._positions[inputs] + places)[:, None]
        if prefill.kwargs.get("encoder_outputs") is not None:
            arguments["encoder_outputs"] = features_by_row(prefill, "encoder_outputs", inputs, is_unread=True)
        prefill.request.adapters.follow(inputs)
        with prefill.router(tree.route, needs_masks=False):
            logits = self.model(**arguments).logits[:, -1]
        # A model that asks for the cache's length puts all rows there, unless its positions are relative.
        self._can_mix_depths = self._has_relative_positions or not tree.was_asked_for_length
        return logits
