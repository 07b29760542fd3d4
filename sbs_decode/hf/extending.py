"""`extend`: continue a sample without repeating a sequence."""

from typing import Any

import torch
from torch import Tensor

from sbs_decode.core.checks import check_count
from sbs_decode.core.noise import root_keys
from sbs_decode.errors import ChangedModelError, InputError
from sbs_decode.estimators.weights import refuse_own_weights
from sbs_decode.hf.engine.model import ModelEngine
from sbs_decode.hf.generate.arguments import check_can_run_alone
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.recorded import logit_rounding, recorded_arguments
from sbs_decode.hf.sampling import run
from sbs_decode.samples import Samples
from sbs_decode.strategies.continuing import continue_search
from sbs_decode.strategies.look_ahead import look_ahead_search


def extend(
    model: Any, samples: Samples, inputs: Tensor | None = None, *, n: int, **generate_kwargs: Any
) -> Samples:
    """The sample with n more rows per input: what asking for k + n at once would have returned.

    Pass the same model and inputs as before, and any processors and criteria. The seed and the other
    settings come from the sample. The model runs on n rows per step. It runs on k + n for a `head`, which
    has no search trace, and with processors or criteria of your own, which may have changed.
    """
    if samples.threshold is None:
        raise refuse_own_weights("`extend`")
    if "seed" not in samples.settings:
        raise InputError("this sample does not record its seed: only a result of `sample` can be extended")
    check_count("n", n)
    check_can_run_alone(model)
    k, repeats = samples.valid.shape[1], samples.settings["repeats"]
    # Another number of rows rounds the model's logits differently, and a low temperature magnifies that.
    tolerance = 3 * logit_rounding(model) ** 0.5 / min(1, samples.settings["temperature"])

    def search(request: Request, digests: list[int]) -> Samples:
        if len(digests) * repeats != len(samples.valid):
            raise ChangedModelError
        if samples.trail is not None and "callbacks" not in samples.settings:
            return continue_search(ModelEngine().prefill(request, n, repeats), samples, n, tolerance)
        keys = (
            samples.trail.keys[:, 0]
            if samples.trail
            else root_keys(samples.settings["seed"], len(digests), repeats, digests)
        )
        return look_ahead_search(ModelEngine().prefill(request, k + n, repeats), keys, k + n)

    search_settings = {name: samples.settings[name] for name in ("strategy", "seed", "repeats")}
    longer = run(model, recorded_arguments(model, samples, inputs, generate_kwargs), search, search_settings)
    if not _is_same(longer.head(k).to("cpu"), samples.to("cpu"), tolerance):
        raise ChangedModelError
    return longer


def _is_same(again: Samples, original: Samples, tolerance: float) -> bool:
    return (
        again.settings == original.settings
        and all(
            torch.equal(again[name], original[name]) for name in ("inputs_digest", "sequences", "lengths")
        )
        and torch.allclose(again.token_log_probs, original.token_log_probs, 0, tolerance)
    )
