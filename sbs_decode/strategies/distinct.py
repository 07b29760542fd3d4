"""Samples of distinct keys, from a frontier or from any other source of draws in Gumbel order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sbs_decode.samples import Samples
from sbs_decode.search.distinct import Accept, Count, Selection, Tally, Text
from sbs_decode.search.frontier import Frontier


def tally_for(
    selection: Selection,
    text: Text,
    sizes: Sequence[int],
    repeats: int,
    is_conditional: bool = False,
    earlier: Samples | None = None,
    fits: Accept | None = None,
) -> Tally:
    """`earlier` holds the draws of a result under the same selection."""
    tally = Tally(selection, text, sizes, repeats, is_conditional, fits)
    if earlier is not None and selection.accept:
        for search, case in enumerate(zip(_sequences(earlier), earlier["key_ranks"].tolist(), strict=True)):
            tally.remember(search, *case)
    return tally


def count_keys(frontier: Frontier, tally: Tally) -> Samples:
    """The draws that make up the tally's keys, each search going on as soon as it knows that it must."""
    tree, sizes = frontier.tree, np.array([count.k for count in tally.counts])
    is_counting, kept = np.ones(len(sizes), bool), np.zeros_like(sizes)
    while is_counting.any():
        # Under a constraint a further key may be far off, and the Gumbels fall at every step.
        is_ready = frontier.is_done | ((frontier.finals >= sizes) & tally.has_floor)
        if len(ready := np.flatnonzero(is_ready & is_counting)):
            finals = frontier.leaves(frontier.finals, max(1, frontier.finals.max()))
            (log_rests, thresholds), wanted = tree.rests(finals), frontier.wanted.copy()
            for search in ready.tolist():
                new = finals[search, kept[search] : frontier.finals[search]]
                draws = tree.trie.sequences(tree.prefixes[new]), tree.log_probs[new].tolist()
                more = tally.read(search, *draws, log_rests[search], [*tree.gumbels[new], thresholds[search]])
                more *= search not in frontier.stuck
                kept[search], is_counting[search] = len(tally.counts[search].ranks), more > 0
                if frontier.is_done[search] or not more:
                    wanted[search] = kept[search] + more
            frontier.want(wanted)
        frontier.step()
    tree.drawn = frontier.leaves(kept, max(1, kept.max()))
    drawn = _with_ranks(Samples.from_tree(tree, is_ordered=True), tally.counts, tally.selection)
    return drawn.down_to([count.floor for count in tally.counts]) if tally.has_floor else drawn


def count_draws(draws: Samples, tally: Tally, search: int, k: int) -> tuple[Samples, int]:
    """Of all draws of one search, those that make up k keys, and how many more it wants."""
    [sequences], unread = _sequences(draws), tally.counts[search]
    log_probs = draws.log_probs[0, : len(sequences)].tolist()
    gumbels = [*draws["gumbels"][0, : len(sequences)].tolist(), draws["threshold"].item()]
    tally.counts[search] = count = Count(k)
    more = tally.read(search, sequences, log_probs, draws["log_unsampled_mass"].item(), gumbels)
    tally.counts[search] = unread  # or a long run would keep every text
    return _with_ranks(draws.cut([len(count.ranks)]), [count], tally.selection), more


def _with_ranks(draws: Samples, counts: list[Count], selection: Selection) -> Samples:
    """`Samples.by_key` turns the result into rows."""
    ranks = [count.ranks + [-1] * (draws.valid.shape[1] - len(count.ranks)) for count in counts]
    return replace(
        draws,
        key_ranks=draws.lengths.new_tensor(ranks),
        keys_wanted=draws.lengths.new_tensor([count.k for count in counts]),
        settings=draws.settings | selection.settings,
    )


def _sequences(draws: Samples) -> list[list[tuple[int, ...]]]:
    rows = zip(draws.tokens.tolist(), draws.lengths.tolist(), strict=True)
    return [[tuple(ids[:length]) for ids, length in zip(*row, strict=True) if length] for row in rows]
