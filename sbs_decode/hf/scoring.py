"""`rescore`: differentiable log-probabilities of sequences already drawn."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import InputError, UnsupportedError
from sbs_decode.estimators.arguments import OutOfReach
from sbs_decode.hf.constraining import Restriction
from sbs_decode.hf.digests import input_digests
from sbs_decode.hf.engine.checksum import weight_checksums
from sbs_decode.hf.engine.clone import borrowed
from sbs_decode.hf.engine.forcing import forced_steps
from sbs_decode.hf.foreign import foreign_code
from sbs_decode.hf.generate.caches import is_cache
from sbs_decode.hf.generate.gradients import gradients_in_generate
from sbs_decode.hf.generate.request import Request, with_request
from sbs_decode.hf.generate.rules import RequestRules
from sbs_decode.hf.generate.stock_processors import widened
from sbs_decode.hf.quirks import quirks
from sbs_decode.hf.recorded import check_input_count, logit_rounding, recorded_arguments
from sbs_decode.hf.sampling import origin
from sbs_decode.hf.support import uncovered
from sbs_decode.samples import Samples
from sbs_decode.search.prefixes import Trie


def rescore(model: Any, samples: Samples, inputs: Any = None, **generate_kwargs: Any) -> Tensor:
    """`[B, k]` float64: the rows' log-probabilities under `model`, with a gradient unless that is off.

    Pass the inputs and any processors as for `sample`. The other settings come from the sample, so the
    result equals its `log_probs`, up to the model's rounding, unless you change one or the model. Dropout
    is off, as in sampling. Fillers get 0, which keeps their product with a weight of 0 finite.
    """
    restriction = Restriction.recorded(samples, generate_kwargs)
    unused = ["stopping_criteria", "stop_strings"] + ["prefix_allowed_tokens_fn"] * restriction.is_conditional
    arguments = recorded_arguments(model, samples, inputs, generate_kwargs, unused)
    if any(is_cache(name, value) for name, value in arguments.items()):
        raise InputError("`rescore` runs each sequence from its start: pass the full prompt and no cache")

    # The checksums let the clone use the fast layers of a search, which have no gradient.
    checksums = None if torch.is_grad_enabled() else weight_checksums(model)
    foreign = foreign_code(model)

    def score(request: Request) -> Tensor:
        def is_same_model() -> bool:
            digests, weights = (
                input_digests(arguments, len(request.prompts)),
                checksums or weight_checksums(model),
            )
            return torch.equal(origin(digests, model, weights, samples), samples["inputs_digest"])

        log_probs = _log_probs(restriction.applied_to(replace(request, foreign_code=foreign)), samples)
        if log_probs.requires_grad and not quirks(model).has_gradient_in_eval:
            log_probs.register_hook(partial(_refuse_gradient, type(model).__name__))
        if reason := uncovered(samples, request.settings | restriction.settings, is_same_model):
            log_probs = log_probs.as_subclass(OutOfReach)
            log_probs.reason = reason
        return log_probs

    with (
        borrowed(model, checksums, in_place=bool(foreign)) as clone,
        gradients_in_generate(clone) if torch.is_grad_enabled() else nullcontext(),
    ):
        return with_request(clone, score, arguments)


def _refuse_gradient(model_name: str, gradient: Tensor) -> None:
    raise UnsupportedError(
        f"{model_name} has a gradient only in training mode, where it has no fixed distribution"
    )


def _log_probs(request: Request, samples: Samples) -> Tensor:
    prompts, (searches, k, longest) = request.prompts, samples.tokens.shape
    check_input_count(samples, len(prompts))
    if longest > request.max_new_tokens:
        raise InputError(f"the sample has {longest} new tokens, and the limit is {request.max_new_tokens}")
    tokens, lengths = (rows.flatten(0, 1).to(prompts.device) for rows in (samples.tokens, samples.lengths))
    rules, trie = RequestRules(request, k), Trie(len(prompts))
    paths = [np.arange(len(tokens)) // (len(tokens) // len(prompts))]
    for column in tokens.cpu().numpy().T[:-1]:
        paths.append(trie.children(paths[-1], column))

    # Rounding can move a token across a cut such as top-p. One within this share of the logits stays in.
    rounding = max(2 * logit_rounding(request.model), 1e-5)

    def scores_of(logits: Tensor, prefixes: Tensor) -> Tensor:
        """A copy, which processors may write into."""
        return widened(logits.index_select(0, prefixes.to(logits.device)).to(prompts.device))

    def processed(scores: Tensor, rows: Tensor, step: int) -> Tensor:
        scores = rules.scores(trie, paths[step][rows.tolist()], scores)
        return (scores if rules.temperature == 1 else scores / rules.temperature).log_softmax(-1)

    totals = samples.log_probs.new_zeros(len(tokens))
    with rules.checked():
        for step, rows, prefixes, logits in forced_steps(request, tokens, lengths):
            # Processors never see a finished or an impossible prefix, as in the search.
            is_possible = (totals > -math.inf).to(rows.device)[rows]
            rows, prefixes = rows[is_possible], prefixes[is_possible]
            if not len(rows):
                continue
            distinct, places = prefixes.unique(return_inverse=True)
            examples = torch.empty_like(distinct).scatter_(0, places, rows)
            log_probs = processed(scores_of(logits, distinct), examples, step)[places, tokens[rows, step]]
            if (is_cut := log_probs.isneginf()).any():
                scores, cut_tokens = scores_of(logits, prefixes[is_cut]), tokens[rows[is_cut], step, None]
                margin = rounding * scores.detach().amax(-1, keepdim=True).abs()
                nudged = processed(scores.scatter_add(1, cut_tokens, margin), rows[is_cut], step)
                log_probs = log_probs.masked_scatter(is_cut, nudged.gather(1, cut_tokens))
            totals = totals.index_add(0, rows.to(totals.device), log_probs.to(totals.device).double())
    return totals.reshape(searches, k)
