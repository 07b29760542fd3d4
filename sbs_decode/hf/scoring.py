"""`rescore`: differentiable log-probabilities of sequences already drawn, by teacher forcing."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.utils import ModelOutput

from sbs_decode.errors import InputError
from sbs_decode.hf.engine.caches import is_cache
from sbs_decode.hf.engine.clone import weight_sharing_clone
from sbs_decode.hf.engine.padding import is_misled_by_padding, unpadded_requests
from sbs_decode.hf.generate.callbacks import adapt
from sbs_decode.hf.generate.request import Request, with_request
from sbs_decode.hf.recorded import recorded_arguments
from sbs_decode.samples import Samples

# Where `generate` runs the encoders. The name depends on the version of transformers.
_ENCODING_STEPS = (
    "_maybe_prepare_encoder_kwargs_for_generation",
    "_prepare_encoder_decoder_kwargs_for_generation",
)


def rescore(model: Any, samples: Samples, inputs: Tensor | None = None, **generate_kwargs: Any) -> Tensor:
    """`[B, k]` float64: the rows' log-probabilities under `model`, with a gradient unless that is off.

    Pass the inputs and any processors as for `sample`. The other settings come from the sample, so the
    result equals its `log_probs`, up to the model's rounding, unless you change one or the model. Dropout
    is off, as in sampling. Fillers get 0, which keeps their product with a weight of 0 finite.
    """
    arguments = recorded_arguments(samples, inputs, generate_kwargs, ("stopping_criteria", "stop_strings"))
    if any(is_cache(name, value) for name, value in arguments.items()):
        raise InputError("`rescore` runs the whole sequence in one pass: pass the full prompt and no cache")
    grad_mode = torch.enable_grad if torch.is_grad_enabled() else torch.no_grad
    model = weight_sharing_clone(model, differentiable=True)
    with _encoders_in(grad_mode, model):
        return with_request(model, grad_mode()(lambda request: _log_probs(request, samples)), arguments)


@contextmanager
def _encoders_in(grad_mode: Any, model: Any) -> Iterator[None]:
    """Exempt the encoders from the `no_grad` around `generate`."""
    with ExitStack() as undo:
        for module in model.modules():
            for name in _ENCODING_STEPS:
                if isinstance(module, GenerationMixin) and hasattr(type(module), name):
                    setattr(module, name, grad_mode()(getattr(module, name)))
                    undo.callback(delattr, module, name)
        yield


def _log_probs(request: Request, samples: Samples) -> Tensor:
    prompts, (searches, k, longest) = request.prompts, samples.tokens.shape
    if len(prompts) != (expected := searches // samples.settings.get("repeats", 1)):
        raise InputError(f"got {len(prompts)} inputs, and the sample was drawn for {expected}")
    if longest > request.max_new_tokens:
        raise InputError(f"the sample has {longest} new tokens, and the limit is {request.max_new_tokens}")
    tokens, lengths = (rows.flatten(0, 1).to(prompts.device) for rows in (samples.tokens, samples.lengths))
    row_inputs = torch.arange(len(tokens), device=prompts.device) // (len(tokens) // len(prompts))
    ids = torch.cat([prompts[row_inputs], tokens], 1)
    processors = [adapt(processor, request, k) for processor in request.processors]

    # Rounding can move a token across a cut such as top-p. One within this share of the logits stays in.
    rounding = max(2 * torch.finfo(request.model.dtype).eps, 1e-5)

    def log_probs_of_tokens(scores: Tensor, rows: Tensor, step: int) -> Tensor:
        for process in processors:
            scores = process(ids[rows, : prompts.shape[1] + step], scores, row_inputs[rows])
        return scores.log_softmax(-1).gather(1, tokens[rows, step, None])[:, 0]

    totals = samples.log_probs.new_zeros(len(tokens))
    for step, logits in enumerate(_forced_logits(request, tokens).unbind(1)):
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


def _forced_logits(request: Request, tokens: Tensor) -> Tensor:
    """`[N, T, V]`: the logits before each of `tokens` `[N, T]`, whose rows come input by input."""
    if not is_misled_by_padding(request):
        return _one_pass(request, tokens)
    rows_by_input = torch.arange(len(tokens)).reshape(len(request.prompts), -1)
    groups = [(rows_by_input[inputs].flatten(), part) for inputs, part in unpadded_requests(request)]
    logits = torch.cat([_one_pass(part, tokens[rows]) for rows, part in groups])
    return logits[torch.cat([rows for rows, _ in groups]).argsort()]


def _one_pass(request: Request, tokens: Tensor) -> Tensor:
    model, (rows, longest) = request.model, tokens.shape
    is_seq2seq = model.config.is_encoder_decoder
    kwargs = {name: value for name, value in request.model_kwargs.items() if not is_cache(name, value)}
    if is_seq2seq:  # expanding writes into it, and it may be the caller's
        kwargs["encoder_outputs"] = type(kwargs["encoder_outputs"])(**kwargs["encoder_outputs"])
    copies = rows // len(request.prompts)
    request.adapters.follow(torch.arange(rows) // copies)
    prompts, kwargs = model._expand_inputs_for_generation(
        expand_size=copies,
        is_encoder_decoder=is_seq2seq,
        input_ids=request.prompts,
        **kwargs,
    )
    for _ in range(longest - 1):  # masks and positions grow as they would in decoding
        kwargs = model._update_model_kwargs_for_generation(
            ModelOutput(), kwargs, is_encoder_decoder=is_seq2seq
        )
    if not is_seq2seq and (embeddings := kwargs.get("inputs_embeds")) is not None:
        kwargs["inputs_embeds"] = torch.cat([embeddings, model.get_input_embeddings()(tokens[:, :-1])], 1)
    if "logits_to_keep" in kwargs:
        kwargs["logits_to_keep"] = longest
    ids = torch.cat([prompts, tokens[:, :-1]], 1)
    inputs = model.prepare_inputs_for_generation(
        ids, is_first_iteration=True, **kwargs | {"use_cache": False}
    )
    return model(**inputs, return_dict=True).logits[:, -longest:]
