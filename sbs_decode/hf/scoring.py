"""`rescore`: differentiable log-probabilities of sequences already drawn."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError, UnsupportedError
from sbs_decode.estimators.arguments import note_uncovered
from sbs_decode.hf.constraining import Restriction
from sbs_decode.hf.digests import input_digests
from sbs_decode.hf.engine.checksum import weight_checksums
from sbs_decode.hf.engine.clone import borrowed
from sbs_decode.hf.engine.forcing import forced_logits
from sbs_decode.hf.generate.caches import is_cache
from sbs_decode.hf.generate.callbacks import adapt
from sbs_decode.hf.generate.gradients import gradients_in_generate
from sbs_decode.hf.generate.request import Request, with_request
from sbs_decode.hf.quirks import quirks
from sbs_decode.hf.recorded import check_input_count, logit_rounding, recorded_arguments
from sbs_decode.hf.sampling import origin
from sbs_decode.hf.support import uncovered
from sbs_decode.samples import Samples


def rescore(model: Any, samples: Samples, inputs: Tensor | None = None, **generate_kwargs: Any) -> Tensor:
    """`[B, k]` float64: the rows' log-probabilities under `model`, with a gradient unless that is off.

    Pass the inputs and any processors as for `sample`. The other settings come from the sample, so the
    result equals its `log_probs`, up to the model's rounding, unless you change one or the model. Dropout
    is off, as in sampling. Fillers get 0, which keeps their product with a weight of 0 finite.
    """
    restriction = Restriction.recorded(samples, generate_kwargs)
    unused = ["stopping_criteria", "stop_strings"] + ["prefix_allowed_tokens_fn"] * restriction.is_conditional
    arguments = recorded_arguments(model, samples, inputs, generate_kwargs, unused)
    if any(is_cache(name, value) for name, value in arguments.items()):
        raise InputError("`rescore` runs the whole sequence in one pass: pass the full prompt and no cache")

    def score(request: Request) -> Tensor:
        def is_same_model() -> bool:
            digests = input_digests(arguments, len(request.prompts))
            return torch.equal(origin(digests, weight_checksums(model), samples), samples["inputs_digest"])

        log_probs = _log_probs(restriction.applied_to(request), samples)
        if log_probs.requires_grad and not quirks(model).has_gradient_in_eval:
            log_probs.register_hook(partial(_refuse_gradient, type(model).__name__))
        if reason := uncovered(samples, request.settings | restriction.settings, is_same_model):
            note_uncovered(samples, log_probs, reason)
        return log_probs

    with borrowed(model) as clone, gradients_in_generate(clone) if torch.is_grad_enabled() else nullcontext():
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
    row_inputs = torch.arange(len(tokens), device=prompts.device) // (len(tokens) // len(prompts))
    ids = torch.cat([prompts[row_inputs], tokens], 1)
    processors = [adapt(processor, request, k) for processor in request.processors]

    # Rounding can move a token across a cut such as top-p. One within this share of the logits stays in.
    rounding = max(2 * logit_rounding(request.model), 1e-5)

    def log_probs_of_tokens(scores: Tensor, rows: Tensor, step: int) -> Tensor:
        for process in processors:
            scores = process(ids[rows, : prompts.shape[1] + step], scores, row_inputs[rows])
        return scores.log_softmax(-1).gather(1, tokens[rows, step, None])[:, 0]

    totals = samples.log_probs.new_zeros(len(tokens))
    for step, logits in enumerate(forced_logits(request, tokens).unbind(1)):
        # Processors never see a finished or an impossible prefix, as in the search.
        rows = ((lengths > step) & (totals > -math.inf).to(lengths.device)).nonzero()[:, 0]
        if not len(rows):
            break
        scores = logits.to(prompts.device, torch.promote_types(logits.dtype, torch.float32))[rows]
        log_probs = log_probs_of_tokens(scores.clone(), rows, step)
        if (is_cut := log_probs.isneginf()).any():
            margin = rounding * scores.detach().amax(-1, keepdim=True).abs()
            nudged = log_probs_of_tokens(scores.scatter_add(1, tokens[rows, step, None], margin), rows, step)
            log_probs = nudged.where(is_cut, log_probs)
        totals = totals.index_add(0, rows.to(totals.device), log_probs.to(totals.device).double())
    return totals.reshape(searches, k)
