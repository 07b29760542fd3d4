"""The result of sampling."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Bounds
from sbs_decode.estimators.controls import free_controls, with_controls
from sbs_decode.estimators.counts import majority_at, ordinary_counts, pass_at
from sbs_decode.estimators.entropy import EntropyEstimator, answer_entropy, estimate_entropy
from sbs_decode.estimators.intervals import Estimate, Range
from sbs_decode.estimators.keyed import acceptance, check_is_plain, sum_by_key, weigh
from sbs_decode.estimators.reinforce import reinforce_coefficients
from sbs_decode.estimators.voting import answer_shares, group_weights, probability_bounds
from sbs_decode.estimators.weights import Method, Weighting, refuse_own_weights
from sbs_decode.samples import batching, display, lines, storage
from sbs_decode.samples.fields import (
    BATCHED,
    GumbelOrder,
    Origin,
    OwnWeights,
    Rows,
    Selected,
    Watched,
    field_names,
    filler,
    mapped,
)
from sbs_decode.search.checks import check_count
from sbs_decode.search.distinct import replayed
from sbs_decode.search.tree import Tree
from sbs_decode.text.decoding import TextDecoder


@dataclass
class Samples(Selected, Watched, OwnWeights, GumbelOrder, Origin, Rows):
    """k distinct sequences for each of B inputs, in the order drawn by stochastic beam search.

    It is a transformers `ModelOutput`, and each drawn sequence is one of its rows. T is the length of the
    longest row, and real numbers are float64 unless a field says otherwise.

    When an input has fewer than k sequences, filler rows follow them. A filler is not `valid`, holds no
    generated token, and has log-probability -inf and weight 0. Plain token ids cannot mark fillers, so
    `generate` warns when it returns any.
    """

    @classmethod
    def from_tree(cls, tree: Tree, is_ordered: bool = False) -> Samples:
        """The sequences that a search drew, which may be in Gumbel order."""
        return cls.from_rows(settings={}, **tree.fields(is_ordered))

    @classmethod
    def from_draw(
        cls,
        draw: Samples,
        prompts: Tensor | None = None,
        pad_token_id: int = 0,
        settings: dict[str, Any] | None = None,
    ) -> Samples:
        """A copy of the result of a search, with `prompts` `[B, P]` in front of its sequences."""
        settings = (draw.settings | (settings or {})) | (
            {"pad_token_id": pad_token_id} if pad_token_id else {}
        )
        # Copies made outside inference mode can take part in autograd.
        fields = mapped(draw, Tensor.clone, *BATCHED)
        return cls.from_rows(prompts, settings=settings, **fields)

    @property
    def prompts(self) -> Tensor:
        """`[B, P]`: the part of `sequences` in front of the generated tokens."""
        _, k, longest = self.tokens.shape
        return self.sequences[::k, : self.sequences.shape[1] - longest]

    @property
    def capped(self) -> Tensor:
        """`[B]`: whether `max_draws` ended the input's search before it had all its rows."""
        if (draws := self.draws) is None:
            return torch.zeros_like(self.valid[:, 0])
        return (self.valid.sum(1) < draws["keys_wanted"]) & (draws["log_unsampled_mass"] > -math.inf)

    @property
    def log_masses(self) -> Tensor:
        """`[B, k]`: the log of the total probability of the draws that each row stands for."""
        if (draws := self.draws) is None:
            return self.log_probs
        return sum_by_key(draws.log_probs, draws["key_ranks"], self.valid.shape[1])

    @property
    def acceptance(self) -> Estimate | None:
        """The probability that a sequence passes `accept` and the condition, if there is either."""
        return acceptance(self)

    def take(self, rows: Tensor) -> Samples:
        """The rows `[B, m]` of each input, with -1 for a filler. They have no threshold."""
        inputs = torch.arange(len(rows), device=rows.device)[:, None]
        fields = mapped(self, lambda field: field[inputs, rows], "token", "row")
        for name, field in fields.items():
            where = (rows < 0).view(*rows.shape, *[1] * (field.ndim - 2))
            fields[name] = field.masked_fill(where, filler(self, name))
        names = {*field_names(self, "input")} - {*field_names(GumbelOrder, "input")}
        fields |= {name: getattr(self, name) for name in names}
        return self.from_rows(self.prompts, settings=dict(self.settings), **fields)

    def cut(self, counts: Sequence[int] | Tensor) -> Samples:
        """The sample of the first `counts[i]` draws of input i, which must be in Gumbel order."""
        counts = torch.as_tensor(counts, device=self.valid.device)[:, None]
        places = torch.arange(self.valid.shape[1], device=counts.device)
        gumbels, log_probs = (
            self[name].masked_fill(places < counts, -math.inf) for name in ("gumbels", "log_probs")
        )
        return replace(
            self.take(places.where(places < counts, -1)[:, : max(1, int(counts.max()))]),
            threshold=self["threshold"].maximum(gumbels.amax(1)),
            log_unsampled_mass=self["log_unsampled_mass"].logaddexp(log_probs.logsumexp(1)),
            trail=self.trail,
        )

    def down_to(self, floors: Sequence[float]) -> Samples:
        """The draws of a search that looked only for Gumbels above `floors`, unless it has left nothing."""
        own = self["threshold"]
        return replace(self, threshold=own.clamp(min=own.new_tensor(floors)).where(own > -math.inf, own))

    def by_key(self) -> Samples:
        """For draws with `key_ranks`, one row per key: its likeliest draw, with the Gumbel of its first."""
        if self.key_ranks is None:
            return self
        width = int(self["keys_wanted"].max())
        ranks = self.key_ranks.where(self.key_ranks >= 0, width)  # a spare place takes the rejected

        def largest(field: Tensor, nothing: float) -> Tensor:
            return field.new_full((len(field), width + 1), nothing).scatter_reduce(1, ranks, field, "amax")

        is_likeliest = self.log_probs == largest(self.log_probs, -math.inf).gather(1, ranks)
        places = torch.arange(ranks.shape[1], device=ranks.device).where(is_likeliest, -1)
        rows, gumbels = largest(places, -1)[:, :width], largest(self["gumbels"], -math.inf)[:, :width]
        return replace(self.take(rows), gumbels=gumbels, key_ranks=None, keys_wanted=None, draws=self)

    def select(self, inputs: Any) -> Samples:
        """Some of the B samples, given by an index, a list of indices, a slice or a mask `[B]`.

        The result gives the same estimates for each input. `extend` and `rescore` take it with the inputs
        that it now holds, in its order and with any padding, so pass an input once for each of its `repeats`.
        Those still count as one input in a bootstrap.
        """
        return batching.select(self, inputs)

    @classmethod
    def cat(cls, parts: Iterable[Samples]) -> Samples:
        """Join samples of different inputs, in order. Their prompts are padded on the left.

        The parts may differ in seed, `repeats`, grammar, budget, length limit and, under stochastic beam
        search, in k. Any other difference in their settings is an error. `settings["seed"]` is None if no
        one value describes all parts. If they differ in `repeats`, each repeat needs its input again, as
        after `select`.

        Inputs with different length limits cannot be extended or rescored in one call, so `select` them by
        `max_length` first.
        """
        return batching.cat(cls, [parts] if isinstance(parts, cls) else list(parts))

    def to(self, device: torch.device | str) -> Samples:
        """The sample on another device. Apple's MPS, which has no float64, gets only `sequences`."""
        return batching.move(self, device)

    def records(self, tokenizer: Any = None) -> list[dict[str, Any]]:
        """One dict per row that is not a filler, for `pandas.DataFrame` or `datasets.Dataset.from_list`.

        The keys are `input`, `repeat`, `row`, `weight`, `length`, `truncated`, `log_prob`, `tokens` and
        `token_log_probs`. A tokenizer adds `text`, and `gumbel` and `key_rank` are there if the sample has
        them. Under `distinct_by`, `accept` or a condition, `log_prob` does not give the row's probability,
        so `min_probability` and `max_probability` hold its `probability_bounds`.
        """
        return display.records(self, tokenizer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. An earlier one is replaced only once the new one is complete.

        The file holds no pickle and no code. Its tensors are named after the fields, and its metadata hold
        the settings, a checksum and the format version, which is 2. Later releases will open it.
        """
        storage.save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Samples:
        """Read a file that `save` wrote, onto the CPU. A damaged or foreign file is an error.

        The result can be extended and rescored like the sample that was saved.

        It also reads the JSON Lines of `sbs-decode sample`, with one input for each line that is not blank.
        That result has `line_numbers`, gives estimates, and its `texts()` need no tokenizer. It has no
        prompts and nothing per step but the tokens, so it cannot be extended or rescored.
        """
        with open(path, "rb") as file:
            start = file.read(8)
        # A safetensors file starts with the length of its header, whose high bytes are 0.
        return (lines if b"{" in start and b"\0" not in start else storage).load(cls, path)

    def __repr__(self) -> str:
        return display.summary(self)

    def weights(self, method: Method | None = None, *, target: Any = None) -> Tensor:
        """`[B, k]` float64: Σ weight·f estimates the expectation of f. Arguments are as for `estimate`.

        A weight is not its row's probability: a row drawn by luck has about 1/k, however rare it is.
        """
        return weigh(self, method, target).log_weights.exp()

    def probability_bounds(self, keys: Any = None) -> Range:
        """`(low, high)`, each `[B, k]`, between which each row's probability is certain to lie.

        It is the probability of the row's key, under `distinct_by` or given `keys` as for `group`. Under
        `accept` or a condition it is that among the valid outputs.
        """
        return probability_bounds(self, keys)

    def estimate(
        self,
        values: Any,
        method: Method | None = None,
        *,
        bounds: Bounds | None = None,
        level: float = 0.95,
        target: Any = None,
        controls: Any = None,
        control_means: Any = 0,
        coefficients: Any = None,
    ) -> Estimate:
        """The expectation of a function of the sequence, for each input.

        Args:
            values: The function on each row: `[B, k]`, flat `[B * k]`, or `[B, k, ...]` for vectors.
            method: `"unordered_set"` is unbiased and its weights sum to 1. `"importance"` is unbiased and
                noisier, and `"normalized"` divides it by the sum of its weights. The default is the
                first, or the strategy's own weights, made to sum to 1.
            bounds: The range of the function over all sequences. Booleans and `lengths` bring their own.
                An end with no limit leaves that end of the interval infinite.
            level: The confidence level of the interval.
            target: The rows' log-probabilities under another distribution, to estimate under that one.
            controls: Control variates on each row, `[B, k]` or `[B, k, C]`, such as `free_controls()`.
            control_means: Their expectations, as one number, `[C]` or `[B, C]`.
            coefficients: The multiple of each to subtract, likewise. By default they are fitted on the
                input's other repeats, or else on the other inputs.
        """
        if controls is None:
            if coefficients is not None:
                raise InputError("`coefficients` are those of control variates: pass `controls` too")
            return weigh(self, method, target).estimate(values, bounds, level)
        if target is not None:
            raise InputError("the means of `controls` do not hold under a `target`: pass only one")
        check_is_plain(self, "`controls`")
        plain = (weighting := Weighting(self, method)).estimate(values, bounds, level)
        return with_controls(plain, weighting, values, controls, control_means, coefficients)

    def free_controls(self) -> Tensor:
        """`[B, k, C]`, with mean 0: surprisal less entropy and, under `references`, EOS less its chance."""
        return free_controls(self)

    def entropy(
        self,
        method: Method | None = None,
        *,
        estimator: EntropyEstimator | None = None,
        bounds: Bounds | None = None,
        level: float = 0.95,
    ) -> Estimate:
        """The entropy of the distribution over sequences, in nats.

        `"surprisal"` is the paper's mean of -log p. `"stepwise"` has the same expectation: it adds up the
        exact entropy of each step along the sequence, and is the default if the sample has them. `bounds` is
        the range of that sum, which by default follows from the length limit and the size of the vocabulary.
        """
        return estimate_entropy(self, method, estimator, bounds, level)

    def group(self, keys: Any, method: Method | None = None) -> list[dict[Hashable, float]]:
        """For each input, the summed weight of each key, heaviest first. See also `probability_bounds`.

        `keys` holds one hashable per row, such as its text or final answer: B lists of k, or B * k flat.
        """
        return group_weights(keys, self.weights(method), self.valid)

    def vote(self, keys: Any, method: Method | None = None) -> list[Hashable]:
        """For each input, the key with the most weight. A tie goes to the one drawn first.

        A row whose key is None abstains, and the result is None only if all do.
        """
        return [next(iter(shares), None) for shares in answer_shares(self, keys, method)]

    def answer_entropy(self, keys: Any, *, level: float = 0.95) -> Range:
        """`(low, high)`, each `[B]`: confidence limits for the entropy in nats of the keys other than None.

        The outputs not drawn may repeat the keys that were, or all differ, so no one number is supported.
        """
        return answer_entropy(self, keys, level)

    def counts(self) -> Tensor:
        """`[B, k]` float64: how often each row occurs in the run of ordinary draws behind the sample.

        The run ends just before its (k+1)-th distinct output. Any n of its draws, picked at random, are n
        independent samples, for n up to k. If nothing is unsampled, the run is endless: its counts are
        infinite, and `weights` gives their shares. It is refused under `accept` or a condition.
        """
        return ordinary_counts(self)

    def pass_at(self, correct: Any, n: int, *, level: float = 0.95) -> Estimate:
        """The probability that any of n ordinary draws is correct, without bias for n up to k.

        `correct` holds True or False for each row, as `[B, k]` or flat.
        """
        return pass_at(self, correct, n, level)

    def majority_at(self, keys: Any, correct: Any, n: int, *, level: float = 0.95) -> Estimate:
        """The probability that the commonest key of n ordinary draws is correct, likewise.

        `keys` are as for `vote`. A tie is broken at random, and it counts as wrong if all n abstain.
        """
        return majority_at(self, keys, correct, n, level)

    def reinforce_coefficients(self, rewards: Any, method: Method | None = None) -> Tensor:
        """`[B, k]`: c such that Σ c·∇log p estimates the gradient of the expected reward without bias."""
        return reinforce_coefficients(self, rewards, method)

    def head(self, count: int) -> Samples:
        """The first `count` rows: what asking for that many would have returned."""
        if (self.draws or self).threshold is None:
            raise refuse_own_weights("`head`")
        check_count("count", count)
        batch_size, k = self.valid.shape
        if count > k:
            raise InputError(f"cannot take {count} rows from a sample of {k}")
        if (draws := self.draws) is None:
            return self.cut([count] * batch_size)
        if self.settings.get("conditional") and "distinct_by" in self.settings:
            rows = zip(*(draws[name].tolist() for name in ("key_ranks", "log_probs", "gumbels")), strict=True)
            counts = [replayed(count, *row) for row in rows]
            kept = draws.cut([len(each.ranks) for each in counts]).down_to([each.floor for each in counts])
        else:
            kept = draws.cut((draws.valid & ((draws["key_ranks"] >= count).cumsum(1) == 0)).sum(1))
        return replace(kept, keys_wanted=draws["keys_wanted"].clamp(max=count)).by_key()

    def texts(self, tokenizer: Any = None) -> list[list[str]]:
        """B lists of k texts, each what its row adds to the prompt's text. A filler's is empty.

        A text that continues a prompt may start with a space. BOS, EOS, padding, language tags and the
        unknown token are dropped. Other special tokens, such as item ids, are kept.
        """
        if self.text_codes is not None:
            codes = self.text_codes.tolist()
            return [["".join(chr(code) for code in row if code >= 0) for row in rows] for rows in codes]
        if tokenizer is None:
            raise InputError("`texts` needs the tokenizer, unless the sample was loaded from JSON Lines")
        prompts = self.prompts.tolist()
        decoder = TextDecoder(tokenizer, self.settings)
        texts = {prompt: decoder.after(prompt) for prompt in set(map(tuple, prompts))}
        inputs = zip(map(tuple, prompts), self.tokens.tolist(), self.lengths.tolist(), strict=True)
        return [
            [texts[prompt](tuple(ids[:length])) for ids, length in zip(rows, lengths, strict=True)]
            for prompt, rows, lengths in inputs
        ]

    @classmethod
    def from_rows(cls, prompts: Tensor | None = None, **fields: Any) -> Samples:
        """Cut the fields to the longest row, pad the tokens, and derive the two flat fields."""
        lengths = fields["lengths"]
        longest = int(lengths.max()) if lengths.numel() else 0
        fields |= {name: fields[name][..., :longest] for name in field_names(cls, "token") if name in fields}
        is_padding = torch.arange(longest, device=lengths.device) >= lengths[..., None]
        fields["tokens"] = fields["tokens"].masked_fill(
            is_padding, fields["settings"].get("pad_token_id") or 0
        )
        sequences = fields["tokens"].flatten(0, 1)
        if prompts is not None:
            sequences = torch.cat(
                [prompts.repeat_interleave(lengths.shape[1], 0), sequences.to(prompts.device)], 1
            )
        return cls(sequences, fields["log_probs"].flatten(), **fields)
