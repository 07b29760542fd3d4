"""`extend`: continue a sample without repeating a sequence."""

from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sbs_decode.core.beam import Draw
from sbs_decode.core.checks import check_count
from sbs_decode.errors import InputError
from sbs_decode.estimators.weights import refuse_own_weights
from sbs_decode.hf.recorded import recorded_arguments
from sbs_decode.hf.sampling import sample
from sbs_decode.samples import Samples
from sbs_decode.strategies.continuing import ChangedModelError, continue_search


def extend(
    model: Any, samples: Samples, inputs: Tensor | None = None, *, n: int, **generate_kwargs: Any
) -> Samples:
    """The sample with n more rows per input: what asking for k + n at once would have returned.

    Pass the same model and inputs as before, and any processors and criteria. The seed and the other
    settings come from the sample. The model runs on n rows per step, or on k + n for a `head`.
    """
    if samples.threshold is None:
        raise refuse_own_weights("`extend`")
    if "seed" not in samples.settings:
        raise InputError("this sample does not record its seed: only a result of `sample` can be extended")
    check_count("n", n)
    k = samples.valid.shape[1]
    arguments = recorded_arguments(samples, inputs, generate_kwargs)
    arguments |= {"k": k + n, "seed": samples.settings["seed"], "repeats": samples.settings["repeats"]}
    # Another number of rows rounds the model's logits differently, and a low temperature magnifies that.
    tolerance = 3 * torch.finfo(model.dtype).eps ** 0.5 / min(1, samples.settings["temperature"])
    if samples.trail is not None:
        first = Draw(**{field.name: getattr(samples, field.name) for field in fields(Draw)})
        arguments["strategy"] = partial(continue_search, first, tolerance)

    longer = sample(model, **arguments)
    longer.settings["strategy"] = samples.settings["strategy"]
    if not _is_same(longer.head(k), samples, tolerance):
        raise ChangedModelError
    return longer


def _is_same(again: Samples, original: Samples, tolerance: float) -> bool:
    return (
        again.settings == original.settings
        and again.inputs_digest == original.inputs_digest
        and torch.equal(again.sequences.cpu(), original.sequences.cpu())
        and torch.equal(again.lengths.cpu(), original.lengths.cpu())
        and torch.allclose(again.token_log_probs.cpu(), original.token_log_probs.cpu(), 0, tolerance)
    )
