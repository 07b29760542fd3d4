"""`sample`: run a search on a transformers model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import FailedInputError, InputError
from sbs_decode.estimators.metrics import References
from sbs_decode.grammars.grammar import Grammar
from sbs_decode.hf.constraining import Restriction
from sbs_decode.hf.digests import adapter_digest, combine, input_digests
from sbs_decode.hf.engine.checksum import Checksums, weight_checksums
from sbs_decode.hf.engine.clone import borrowed
from sbs_decode.hf.engine.plan import planned
from sbs_decode.hf.foreign import foreign_code
from sbs_decode.hf.generate.arguments import call_arguments, check_can_run_alone, sample_size
from sbs_decode.hf.generate.request import Request, with_request
from sbs_decode.hf.generate.settings import passed, passed_or_default
from sbs_decode.hf.limits import warn_of_default_limit
from sbs_decode.hf.selecting import check_selection, selected_search
from sbs_decode.samples import Samples
from sbs_decode.samples.batching import select
from sbs_decode.search.checks import check_count, check_k
from sbs_decode.search.distinct import Accept, DistinctBy, Selection
from sbs_decode.search.noise import Seed, resolve_seed, root_keys
from sbs_decode.strategies import Strategy, find_strategy
from sbs_decode.strategies.watching import watching


def sample(
    model: Any,
    inputs: Any = None,
    *,
    k: int | None = None,
    seed: Seed = None,
    repeats: int = 1,
    strategy: str | Strategy = "stochastic_beam",
    distinct_by: DistinctBy | None = None,
    accept: Accept | None = None,
    max_draws: int | None = None,
    grammar: Grammar | Sequence[Grammar] | None = None,
    conditional: bool | None = None,
    max_expansions: int | None = None,
    references: References | None = None,
    **generate_kwargs: Any,
) -> Samples:
    """Draw k distinct sequences for each input, as an exact sample without replacement.

    Args:
        model: Any model with `generate`. It is left as it was found.
        inputs: A list of texts or of conversations, which need `tokenizer`. If any is a conversation, all
            outputs also end with the assistant's turn. Or as for `generate`, such as `**tokenizer(...)`.
        **generate_kwargs: The settings of `generate`, and `tokenizer`. Temperature, top-k, top-p and similar
            settings apply only if they are passed here, and never from the checkpoint.
        k: The sample size, up to 100,000. `num_return_sequences`, or else `num_beams`, may stand in for it.
        seed: One integer, under which different inputs get independent noise in any call, or one integer
            per input. By default, drawn from torch's generator.
        repeats: Independent samples per input. They follow one another in the result, whose B is then
            `inputs * repeats`, and share the forward passes of the prefixes they have in common.
            `k=1, repeats=n` is ordinary sampling.
        strategy: `"stochastic_beam"`, `"systematic_beam"`, `"conditional_poisson_beam"`, or a search of your
            own. The other two beams draw distinct sequences in another way, and bring their own weights.
        distinct_by: What must differ between rows: their `"tokens"` (the default), their `"text"`, or the
            key that a function computes from the text, or from an input's index and the text. The last two
            need `tokenizer`, as `accept` does.
        accept: A verifier, called with an input's index and a text. Drawing goes on until k pass, and
            estimates are conditional on passing.
        max_draws: The most sequences that `distinct_by` and `accept` may draw for an input. The default is
            16 times k, and at least 128.
        grammar: The texts that are valid, or a list with a grammar for each input. All but
            `Grammar.tokens`, which masks by default, need `tokenizer`.
        conditional: Whether to sample the model's distribution given that the output fits `grammar` and
            `prefix_allowed_tokens_fn`, in place of masking each step. By default, only if there is a grammar
            and it has few texts, or if `max_expansions` is given. `settings["conditional"]` says which.
        max_expansions: The most prefixes that a conditional search may run the model on, for each input: by
            default 2,000 + 100 k.
        references: One or several for each input. The search then records the probabilities of their
            tokens, from which `expected_score` gets less error. It needs `tokenizer`, and changes no draw.
    """
    arguments = call_arguments(model, inputs, generate_kwargs)

    def or_configured(**values: Any) -> dict[str, Any]:
        return {
            name: passed_or_default(name, model, arguments) if value is None else value
            for name, value in values.items()
        }

    size, run_search = sample_size(k, arguments), find_strategy(strategy)
    check_k(size)
    check_count("repeats", repeats)
    seed = passed("seed", arguments) if seed is None else seed
    check_can_run_alone(model, has_seed=seed is not None)
    seed = resolve_seed(seed)
    selection = Selection(**or_configured(distinct_by=distinct_by, accept=accept, max_draws=max_draws))
    restriction = Restriction(
        **or_configured(grammar=grammar, conditional=conditional, max_expansions=max_expansions),
        tokenizer=arguments.get("tokenizer"),
    )
    check_selection(selection, restriction, strategy)
    if references is not None and (selection.reads_text or restriction.is_conditional):
        raise InputError(
            "`references` correct the estimates of a plain sample, and not under `distinct_by`, `accept` "
            "or a condition: pass them to `expected_score` alone"
        )

    def search(request: Request, digests: list[int]) -> Samples:
        noise_keys = root_keys(seed, len(digests), repeats, digests)
        if selection.reads_text or restriction.is_conditional:
            return selected_search(request, noise_keys, [size] * noise_keys.numel(), selection, restriction)
        with planned(restriction.applied_to(request), size, repeats, strategy == "stochastic_beam") as engine:
            return watching(run_search, references, arguments.get("tokenizer"))(engine, noise_keys, size)

    name = strategy if isinstance(strategy, str) else getattr(strategy, "__name__", repr(strategy))
    return run(model, arguments, search, {"strategy": name, "seed": seed, "repeats": repeats}, restriction)


def run(
    model: Any,
    arguments: dict[str, Any],
    search: Callable[[Request, list[int]], Samples],
    settings: dict[str, Any],
    restriction: Restriction,
) -> Samples:
    """Prepare the request, give it to `search` with a digest of each input, and wrap the result."""
    checksums, foreign = weight_checksums(model), foreign_code(model)
    settings = settings | restriction.settings

    def decode(request: Request) -> Samples:
        digests = input_digests(arguments, len(request.prompts))
        try:
            with torch.inference_mode():
                draw = search(replace(request, foreign_code=foreign), digests)
        except FailedInputError as error:
            repeats = settings["repeats"]
            kept = [index * repeats + repeat for index in error.finished for repeat in range(repeats)]
            error.samples = select(wrapped(error.samples, request, digests), kept, repeats) if kept else None
            raise
        return wrapped(draw, request, digests)

    def wrapped(draw: Samples, request: Request, digests: list[int]) -> Samples:
        prompts = request.prompts.repeat_interleave(settings["repeats"], 0)
        samples = Samples.from_draw(draw, prompts, request.pad_token_id, settings | request.settings)
        if request.config.forced_eos_token_id is not None:
            samples.truncated = samples.lengths == request.max_new_tokens
        if request.has_default_limit and samples.truncated.any():
            warn_of_default_limit(request.max_new_tokens)
        samples = restriction.marked(samples)
        return replace(samples, inputs_digest=origin(digests, model, checksums, samples)).by_key()

    with borrowed(model, checksums, in_place=bool(foreign)) as decoding_model:
        return with_request(decoding_model, decode, arguments)


def origin(digests: list[int], model: Any, checksums: Checksums, samples: Samples) -> Tensor:
    """What `samples.inputs_digest` is for these inputs, weights and adapters."""
    # Moving a model can untie equal weights.
    state = combine(dict.fromkeys(each.lanes for each in checksums.values())) ^ adapter_digest(model)
    origins = torch.tensor([digest ^ state for digest in digests], device=samples.valid.device)
    return origins.repeat_interleave(samples.settings["repeats"])
