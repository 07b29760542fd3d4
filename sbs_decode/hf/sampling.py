"""`sample`: run a search on a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria, TemperatureLogitsWarper

from sbs_decode.core.checks import check_count
from sbs_decode.core.devices import float64_device
from sbs_decode.core.noise import Seed, resolve_seed
from sbs_decode.core.prefixes import Prefixes, SequenceModel
from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.hf.engine.clone import weight_sharing_clone
from sbs_decode.hf.engine.padding import UnpaddedSteppers, is_misled_by_padding
from sbs_decode.hf.engine.stepping import Stepper
from sbs_decode.hf.generate.callbacks import adapt
from sbs_decode.hf.generate.request import Request, with_request
from sbs_decode.hf.generate.settings import passed
from sbs_decode.hf.recorded import callbacks_in, digest_inputs
from sbs_decode.samples import Samples
from sbs_decode.strategies import Strategy, find_strategy

_POSITION_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def sample(
    model: Any,
    inputs: Tensor | None = None,
    *,
    k: int | None = None,
    seed: Seed = None,
    repeats: int = 1,
    strategy: str | Strategy = "stochastic_beam",
    **generate_kwargs: Any,
) -> Samples:
    """Draw k distinct sequences for each input, as an exact sample without replacement.

    Args:
        model: Any model with `generate`. It is left as it was found.
        inputs: As for `generate`, which also documents `generate_kwargs`. Temperature, top-k, top-p and
            their kin apply only if they are passed here.
        k: The sample size. `num_return_sequences`, or else `num_beams`, may stand in for it.
        seed: One integer for the batch, or one per input. By default, drawn from torch's generator.
        repeats: Independent samples per input. They follow one another in the result, whose B is then
            `inputs * repeats`, and share the forward passes of the prefixes they have in common.
        strategy: The name of the search to run, or the search itself. The others draw distinct
            sequences by another law, and bring their own weights.
    """
    size = _sample_size(k, generate_kwargs)
    run_search = find_strategy(strategy)
    seed = resolve_seed(passed("seed", generate_kwargs) if seed is None else seed)
    if inputs is not None:
        generate_kwargs["inputs"] = inputs
    _check_inputs(generate_kwargs)

    def decode(request: Request) -> Samples:
        with torch.inference_mode():
            draw = run_search(as_sequence_model(request, size), size, seed, repeats)
        # Copies made outside inference mode can take part in autograd.
        vars(draw).update({name: each.clone() for name, each in vars(draw).items() if torch.is_tensor(each)})
        if request.config.forced_eos_token_id is not None:
            draw.truncated = draw.lengths == request.max_new_tokens
        name = getattr(strategy, "__name__", strategy)
        settings = {
            "strategy": name if isinstance(name, str) else repr(name),
            "seed": seed,
            "repeats": repeats,
            "max_new_tokens": request.max_new_tokens,
            **request.settings,
            **callbacks_in(generate_kwargs),
        }
        prompts = request.prompts.repeat_interleave(repeats, 0)
        samples = Samples.from_draw(draw, prompts, request.pad_token_id, settings)
        samples.inputs_digest = digest_inputs(generate_kwargs)
        return samples

    return with_request(weight_sharing_clone(model), decode, generate_kwargs)


def as_sequence_model(request: Request, k: int) -> SequenceModel:
    """The distribution that a request describes, in the terms of the model-free core."""
    prompts, stock_processors, temperature = request.prompts, list(request.processors), 1.0
    if stock_processors and type(stock_processors[-1]) is TemperatureLogitsWarper:
        temperature = stock_processors.pop().temperature  # the core applies it without a pass of its own
    processors = [adapt(processor, request, k) for processor in stock_processors]
    criteria = [adapt(each, request, k) for each in request.criteria if type(each) is not MaxLengthCriteria]
    with _naming_position_limit(request, 0):
        stepper = UnpaddedSteppers(request) if is_misled_by_padding(request) else Stepper(request)
    state_device = float64_device(stepper.device)

    def join(prefixes: Prefixes) -> tuple[Tensor, Tensor]:
        inputs = prefixes.inputs.to(prompts.device)
        return torch.cat([prompts[inputs], prefixes.tokens.to(prompts.device)], 1), inputs

    def step(prefixes: Prefixes) -> Tensor:
        input_ids, inputs = join(prefixes)
        with _naming_position_limit(request, prefixes.tokens.shape[1]):
            scores = stepper(prefixes, input_ids)
        for process in processors:
            scores = process(
                input_ids, scores.to(prompts.device, torch.promote_types(scores.dtype, torch.float32)), inputs
            )
        return scores

    def is_finished(prefixes: Prefixes) -> Tensor:
        input_ids, inputs = join(prefixes)
        finished = torch.zeros_like(inputs, dtype=torch.bool)
        for stops in criteria:
            finished |= stops(input_ids, None, inputs)
        return finished.to(state_device)

    return SequenceModel(step, is_finished, request.max_new_tokens, len(prompts), temperature, state_device)


@contextmanager
def _naming_position_limit(request: Request, depth: int) -> Iterator[None]:
    """Explain a failure past the model's last position. Many models can go on, so none is stopped early."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        config = request.model.config.get_text_config(decoder=True)
        limit = next(filter(None, (getattr(config, name, None) for name in _POSITION_LIMITS)), None)
        embeds = (
            None if request.model.config.is_encoder_decoder else request.model_kwargs.get("inputs_embeds")
        )
        prompt_length = (request.prompts if embeds is None else embeds).shape[1]
        if limit is None or prompt_length + depth <= limit or "memory" in str(error):
            raise
        raise InputError(
            f"{type(request.model).__name__} has {limit} positions, too few for a prompt of {prompt_length} "
            f"tokens and {depth + 1} new ones: shorten the prompt or lower `max_new_tokens`"
        ) from error


def _check_inputs(arguments: dict[str, Any]) -> None:
    for name in ("inputs", "input_ids"):
        value = arguments.get(name)
        if value is not None and not (isinstance(value, Tensor) and value.ndim > 1):
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise InputTypeError(
                f"`{name}` must be a tensor with one row per input, got {found}: "
                'pass `**tokenizer(texts, return_tensors="pt", padding=True)`'
            )


def _sample_size(k: int | None, arguments: dict[str, Any]) -> int:
    """k from its three spellings, and from arguments before a config."""
    rows, beams = arguments.get("num_return_sequences"), arguments.get("num_beams")
    if k is not None and rows not in (None, k):
        raise InputError(f"k={k} contradicts num_return_sequences={rows}")
    configured = [passed("num_return_sequences", arguments), passed("num_beams", arguments)]
    configured.sort(key=lambda size: size == 1)  # a config's 1 may be only a default, so it goes last
    size = next((size for size in (k, rows, beams, *configured) if size is not None), None)
    if size is None:
        raise InputError("say how many sequences to draw: pass `k` to sample, or `num_beams` to generate")
    check_count("k", size)
    return int(size)
