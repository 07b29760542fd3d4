"""Sample without replacement from a distribution conditioned on a constraint, by A* sampling.

The Gumbels are those of the unconstrained tree, and a child that the constraint forbids is discarded after it
has had its share of them. So the valid sequences keep their order, and a prefix's G is an upper bound on
those below it. A sequence is final once no open prefix beats it (Maddison, Tarlow and Minka, 2014). A beam
would not do, since a prefix that it prunes comes back when the better ones turn out to be dead ends.
"""

from __future__ import annotations

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.engine import Engine
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.layouts import Prefixes
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.errors import SearchBudgetError, UndefinedDistributionError
from sbs_decode.samples import Samples
from sbs_decode.strategies.distinct import Selection, Text, draw_until_distinct

_BASE_BUDGET, _BUDGET_PER_KEY = 2000, 100
# Between rounds, a search for a further key may turn out to be needless.
_PASSES_PER_ROUND = 2
_MAX_WIDTH = 64
_MIN_WIDTH = 8
_NEARLY_AS_GOOD = 2.0
# A prefix lists this many of its best children. Should the rest come to matter, it is expanded again.
_LISTED_CHILDREN = 64
_CPU_CHUNK_ELEMENTS, _ACCELERATOR_CHUNK_ELEMENTS = 2**17, 2**23


class Constraint(Protocol):
    """A set of sequences, given by a state for each prefix. A state never changes."""

    def start(self, index: int) -> Any: ...

    def advance(self, state: Any, token: int) -> Any: ...

    def allowed(self, states: Sequence[Any], vocab_size: int) -> Tensor:
        """`[N, V]` bool: the tokens that may come next."""

    def is_complete(self, state: Any) -> bool:
        """Whether a sequence may end here."""


@dataclass(slots=True)
class _Node:
    search: _Search
    parent: _Node | None
    tokens: tuple[int, ...]
    log_prob: float
    gumbel: float
    key: int
    bound: float
    """The largest G that this entry of the queue stands for."""
    log_mass: float
    """The mass that it stands for, with that of the `siblings` which wait behind it."""
    siblings: Iterator[_Node] | None = None
    listed: tuple[int, ...] = ()
    """The children that earlier expansions have listed."""
    entropy: float = 0.0
    """Of the distribution that the last token was drawn from."""
    state: Any = None
    is_truncated: bool = False

    def __lt__(self, other: _Node) -> bool:
        return self.bound > other.bound

    def path(self) -> list[_Node]:
        node, nodes = self, []
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class _Search:
    """One sample's queue of open prefixes, and the valid sequences that it has found, best first."""

    def __init__(self, index: int) -> None:
        self.index, self.drawn, self.wanted, self.expansions = index, 0, 0, 0
        self.queue: list[_Node] = []
        self.found: list[_Node] = []

    @property
    def bar(self) -> float:
        """The G that a prefix must beat to matter."""
        return self.found[self.wanted - 1].gumbel if len(self.found) >= self.wanted else -math.inf

    def take(self) -> list[_Node]:
        """The best open prefix, and those that are likely enough to be needed to join it in one pass."""
        nodes: list[_Node] = []
        while self.queue and (best := self.queue[0].bound) > self.bar and len(nodes) < _MAX_WIDTH:
            if (
                nodes
                and best < nodes[0].bound - _NEARLY_AS_GOOD
                and len(nodes) >= self.wanted - len(self.found)
            ):
                break
            if len(nodes) >= max(_MIN_WIDTH, self.wanted - len(self.found), self.expansions // 16):
                break
            nodes.append(node := heapq.heappop(self.queue))
            if node.siblings is not None:
                self.push(node.siblings)
                node.siblings, node.log_mass = None, node.log_prob
        return nodes

    def settle(self) -> None:
        """Draw the wanted sequences that no open prefix beats."""
        best_open = self.queue[0].bound if self.queue else -math.inf
        self.drawn += sum(node.gumbel >= best_open for node in self.found[self.drawn : self.wanted])

    def push(self, siblings: Iterator[_Node]) -> None:
        if (node := next(siblings, None)) is not None:
            node.siblings = None if node.listed else siblings
            heapq.heappush(self.queue, node)


def conditional_search(
    engine: Engine,
    keys: Tensor,
    constraint: Constraint,
    text: Text,
    selection: Selection,
    k: Sequence[int],
    budget: int | None = None,
    earlier: Samples | None = None,
) -> Samples:
    """The valid draws for `k[i]` keys in search i, as `draw_until_distinct` returns them."""
    search = BestFirst(engine, keys, constraint, budget or _BASE_BUDGET + _BUDGET_PER_KEY * max(k))
    first = search.draw(k if selection.reads_text else [size + 1 for size in k])
    return draw_until_distinct(
        first,
        lambda _, n: search.draw(n, _PASSES_PER_ROUND),
        text,
        selection,
        k,
        keys.shape[1],
        earlier=earlier,
    )


class BestFirst:
    """One search for each of the root keys `[inputs, repeats]`. Each may expand `budget` prefixes."""

    def __init__(self, engine: Engine, keys: Tensor, constraint: Constraint, budget: int) -> None:
        self._engine, self._constraint, self._budget = engine, constraint, budget
        self._root_keys = keys.flatten().to(engine.device)
        self._searches = [_Search(search // keys.shape[1]) for search in range(keys.numel())]
        for search, key, gumbel in zip(
            self._searches, keys.flatten().tolist(), Nodes.roots(keys, 1).gumbels[:, 0].tolist(), strict=True
        ):
            state = constraint.start(search.index)
            search.queue.append(_Node(search, None, (), 0.0, gumbel, key, gumbel, 0.0, state=state))

    def draw(self, n: Sequence[int], max_passes: float = math.inf) -> Samples:
        """All that was drawn before, and `n[i]` more in search i, or as many as `max_passes` make final.

        The threshold is only an upper bound, until `cut` takes it from a draw that it leaves out.
        """
        for search, count in zip(self._searches, n, strict=True):
            search.wanted = search.drawn + count
        while max_passes and (nodes := [node for search in self._searches for node in search.take()]):
            nodes, prefixes = self._without_finished(nodes), []
            for node in nodes:
                if node.bound > node.search.bar:
                    prefixes.append(node)
                else:
                    heapq.heappush(node.search.queue, node)
            if prefixes:
                self._expand(prefixes)
                max_passes -= 1
        for search in self._searches:
            search.settle()
        return self._samples()

    def _without_finished(self, nodes: list[_Node]) -> list[_Node]:
        """Give new nodes their state, and set aside those that are whole sequences."""
        engine, by_length, unfinished = self._engine, defaultdict(list), []
        for node in nodes:
            if node.state is None and node.parent is not None:
                node.state = self._constraint.advance(node.parent.state, node.tokens[-1])
                by_length[len(node.tokens)].append(node)
            else:
                unfinished.append(node)
        for length, level in by_length.items():
            prefixes = Prefixes.of([(node.search.index, node.tokens) for node in level])
            verdicts = engine.is_finished(Prefixes(*(field.to(engine.device) for field in prefixes)))
            for node, is_finished in zip(level, verdicts.tolist(), strict=True):
                if not is_finished and length < engine.max_length:
                    unfinished.append(node)
                elif self._constraint.is_complete(node.state):
                    node.is_truncated = not is_finished
                    bisect.insort(node.search.found, node)
        return unfinished

    def _expand(self, nodes: list[_Node]) -> None:
        for node in nodes:
            search = node.search
            search.expansions += 1
            if search.expansions > self._budget:
                raise SearchBudgetError(
                    search.index,
                    f"needs more than the {self._budget} expanded prefixes that `max_expansions` allows: "
                    "raise that budget, or use `conditional=False`, which masks each step and so samples "
                    "another distribution",
                )
        logits = self._engine.logits_after([(node.search.index, node.tokens) for node in nodes])
        self._vocab_size = logits.shape[1]
        elements = _CPU_CHUNK_ELEMENTS if self._engine.device.type == "cpu" else _ACCELERATOR_CHUNK_ELEMENTS
        size = max(1, elements // self._vocab_size)
        for start in range(0, len(nodes), size):
            self._list_children(nodes[start : start + size], logits[start : start + size])

    def _list_children(self, nodes: list[_Node], logits: Tensor) -> None:
        device = self._engine.device
        rows = torch.arange(len(nodes), device=device)[:, None]
        next_tokens = NextTokens(logits, rows, self._engine.temperature)
        _, entropies, largest_logits = (field[:, 0].tolist() for field in next_tokens.predictions())
        allowed = self._constraint.allowed([node.state for node in nodes], logits.shape[1])
        for row, (node, largest) in enumerate(zip(nodes, largest_logits, strict=True)):
            if not math.isfinite(largest):
                raise UndefinedDistributionError.after(node.search.index, node.tokens, largest == -math.inf)
            if node.listed:
                allowed[row, list(node.listed)] = False

        scores = torch.tensor([(node.log_prob, node.gumbel) for node in nodes], dtype=torch.float64).to(
            device
        )
        parents = Nodes(scores[:, 0], scores[:, 1], torch.tensor([node.key for node in nodes]).to(device))
        children, tokens = _allowed_children(parents, next_tokens, allowed.to(device))
        count = _LISTED_CHILDREN + max(len(node.listed) for node in nodes)
        best = children.gumbels.topk(min(count + 1, tokens.shape[1])).indices
        kept, unlisted = (
            children.gather(best),
            children.log_probs.scatter(1, best, -math.inf).logsumexp(1, True),
        )
        masses = kept.log_probs.flip(1).logcumsumexp(1).flip(1).logaddexp(unlisted)
        columns = (field.tolist() for field in (tokens.gather(1, best), *kept, masses))
        for node, entropy, *fields in zip(nodes, entropies, *columns, strict=True):
            node.search.push(_children(node, entropy, count, fields))

    def _samples(self) -> Samples:
        searches, engine = self._searches, self._engine
        if empty := [search.index for search in searches if not search.found]:
            raise UndefinedDistributionError(
                empty[0],
                f"has no valid output of up to {engine.max_length} tokens: the limit is too low, the model's "
                "tokens cannot spell one, or its settings rule them all out",
            )
        drawn = [search.found[: search.drawn] for search in searches]
        paths = [[node.path() for node in nodes] for nodes in drawn]
        rest = [search.queue + search.found[search.drawn :] for search in searches]
        width, longest = max(map(len, drawn)), max(len(node.tokens) for nodes in drawn for node in nodes)

        def table(rows: list[list[Any]], filler: Any, dtype: torch.dtype = torch.float64) -> Tensor:
            size = max(1, *map(len, rows))
            return torch.tensor([row + [filler] * (size - len(row)) for row in rows], dtype=dtype).to(
                engine.device
            )

        def per_token(value: Any, dtype: torch.dtype = torch.float64) -> Tensor:
            rows = [[*map(value, path)] for own in paths for path in own + [[]] * (width - len(own))]
            return table(rows, 0, dtype).view(len(paths), width, longest)

        lengths = table([[len(node.tokens) for node in nodes] for nodes in drawn], 0, torch.long)
        return Samples.from_rows(
            tokens=per_token(lambda node: node.tokens[-1], torch.long),
            token_log_probs=per_token(lambda node: node.log_prob - node.parent.log_prob),
            token_entropies=per_token(lambda node: node.entropy),
            lengths=lengths,
            log_probs=table([[node.log_prob for node in nodes] for nodes in drawn], -math.inf),
            valid=lengths > 0,
            truncated=table([[node.is_truncated for node in nodes] for nodes in drawn], False, torch.bool),
            gumbels=table([[node.gumbel for node in nodes] for nodes in drawn], -math.inf),
            threshold=table([[node.bound for node in nodes] for nodes in rest], -math.inf).amax(1),
            log_unsampled_mass=table(
                [[node.log_mass for node in nodes] for nodes in rest], -math.inf
            ).logsumexp(1),
            max_length=lengths.new_full([len(drawn)], engine.max_length),
            vocab_size=lengths.new_full([len(drawn)], self._vocab_size),
            root_keys=self._root_keys,
            expansions=lengths.new_tensor([search.expansions for search in searches]),
            settings={"conditional": True},
        )


def _allowed_children(parents: Nodes, next_tokens: NextTokens, allowed: Tensor) -> tuple[Nodes, Tensor]:
    """The children `[N, m]` of nodes `[N]` with the noise that a beam gives them, and their tokens.

    Only blocks with an allowed token are split, and the forbidden children among them are emptied.
    """
    rows, shape = next_tokens.rows, next_tokens.blocks.tokens.shape
    allowed = F.pad(allowed, (0, shape.numel() - allowed.shape[1])).view(-1, *shape)
    is_open = allowed.any(2)
    chosen = is_open.int().topk(max(1, int(is_open.sum(1).max()))).indices
    blocks = parents.split(next_tokens.block_log_probs(rows[:, 0])).gather(chosen)
    tokens, log_probs = next_tokens.within(rows.expand_as(chosen), chosen)
    children = blocks.split(log_probs).emptied(~allowed[rows, chosen])
    return Nodes(*(field.flatten(1) for field in children)), tokens.flatten(1)


def _children(parent: _Node, entropy: float, count: int, fields: list[list[Any]]) -> Iterator[_Node]:
    """The first `count` children, best first, and then the parent again to stand for the rest."""
    for place, (token, log_prob, gumbel, key, log_mass) in enumerate(zip(*fields, strict=True)):
        if gumbel == -math.inf:
            return
        if place == count:
            yield replace(
                parent, bound=gumbel, log_mass=log_mass, listed=(*parent.listed, *fields[0][:count])
            )
        else:
            tokens = (*parent.tokens, token)
            yield _Node(
                parent.search, parent, tokens, log_prob, gumbel, key, gumbel, log_mass, entropy=entropy
            )
