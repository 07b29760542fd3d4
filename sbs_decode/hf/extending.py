"""`extend`: continue a sample without repeating a sequence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import ChangedModelError, InputError
from sbs_decode.estimators.arguments import holds_whole_support
from sbs_decode.estimators.weights import refuse_own_weights
from sbs_decode.hf.constraining import Restriction
from sbs_decode.hf.digests import adapter_digest
from sbs_decode.hf.generate.arguments import check_can_run_alone
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.recorded import check_input_count, logit_rounding, recorded_arguments
from sbs_decode.hf.sampling import run
from sbs_decode.hf.selecting import check_selection, rounding_of, selected_search
from sbs_decode.samples import Samples
from sbs_decode.search.checks import counts_per_input
from sbs_decode.search.distinct import recorded_selection

_LIMITS = {"max_draws": None, "max_expansions": None}
"""The settings that may change, since the order of the draws does not depend on them."""


def extend(
    model: Any,
    samples: Samples,
    inputs: Any = None,
    *,
    n: int | Sequence[int] | Tensor,
    **generate_kwargs: Any,
) -> Samples:
    """The sample with n more rows per input: what asking for k + n at once would have returned.

    `n` may hold one count for each of the sample's B inputs, and those with fewer rows get fillers.

    Pass the same model and inputs as before, and any processors, criteria and other functions. The seed and
    the other settings come from the sample. The model runs only on the way to the new rows, and `accept` is
    asked only about new texts. The whole search is repeated with processors, criteria or hooks of your own,
    which may have changed, and in half precision if the inputs are now batched otherwise.
    """
    draws = samples.draws or samples
    sizes = sizes_after(samples, n)
    check_can_run_alone(model)
    repeats, selection = samples.settings["repeats"], recorded_selection(samples.settings, generate_kwargs)
    restriction = Restriction.recorded(samples, generate_kwargs)
    check_selection(selection, restriction)

    def search(request: Request, digests: list[int]) -> Samples:
        check_input_count(samples, len(digests))
        noise_keys = samples["root_keys"].reshape(-1, repeats)
        found = selected_search(request, noise_keys, sizes, selection, restriction, draws)
        return replace(found, input_keys=samples.to(found.valid.device).input_keys)

    search_settings = {name: samples.settings[name] for name in ("strategy", "seed", "repeats")}
    arguments = recorded_arguments(model, samples, inputs, generate_kwargs)
    longer = run(model, arguments, search, search_settings, restriction)
    # The digests of samples that 0.2.0 saved leave the adapters out.
    changes = (longer["inputs_digest"].cpu() ^ samples["inputs_digest"].cpu()).tolist()
    if set(changes) - {0, adapter_digest(model)}:
        raise ChangedModelError
    if not _starts_alike(
        (longer.draws or longer).to("cpu"), draws.to("cpu"), rounding_of(samples, logit_rounding(model))
    ):
        raise ChangedModelError
    # A decoder-only model's prompts may be padded differently, and their digest stands for them.
    if model.config.is_encoder_decoder and not torch.equal(longer.prompts.cpu(), samples.prompts.cpu()):
        raise ChangedModelError
    return longer


def sizes_after(samples: Samples, n: Any) -> list[int]:
    """The rows that each input takes after n more. Fillers for which no sequence was left still count."""
    if (samples.draws or samples).threshold is None:
        raise refuse_own_weights("`extend`")
    if "seed" not in samples.settings:
        raise InputError("this sample does not record its seed: only a result of `sample` can be extended")
    if samples.key_ranks is not None:
        raise InputError("`draws` must stop just before a new key: pass `extend` the result that holds them")
    counts = counts_per_input("n", n, len(samples.valid), least=int(not samples.draws and isinstance(n, int)))
    if samples.draws is not None:
        sizes = samples.draws["keys_wanted"]
    else:
        sizes = samples.valid.sum(1).masked_fill(holds_whole_support(samples), samples.valid.shape[1])
    return [size + count for size, count in zip(sizes.tolist(), counts, strict=True)]


def _starts_alike(longer: Samples, original: Samples, tolerance: float) -> bool:
    sizes = original.valid.sum(1)
    if original.key_ranks is not None:  # a lower `max_draws` may keep fewer
        sizes = sizes.minimum(longer.valid.sum(1))
    longer, original = longer.cut(sizes), original.cut(sizes)
    exact = {"tokens", "lengths", "key_ranks"} & original.keys()
    return (
        longer.settings | _LIMITS == original.settings | _LIMITS
        and all(torch.equal(longer[name], original[name]) for name in exact)
        and torch.allclose(longer.token_log_probs, original.token_log_probs, 0, tolerance)
    )
