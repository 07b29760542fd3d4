"""Record the probabilities of the references' tokens at every step of a search, whatever its strategy."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.metrics import References, reference_groups
from sbs_decode.samples import Samples
from sbs_decode.search.engine import Engine
from sbs_decode.strategies import Strategy
from sbs_decode.text.references import ReferenceTokens


def watching(strategy: Strategy, references: References | None, tokenizer: Any) -> Strategy:
    """The same search, whose result also holds what each step predicted for the references' tokens."""
    if references is None:
        return strategy
    if tokenizer is None:
        raise InputError("`references` are followed token by token: pass `tokenizer`")

    def search(engine: Engine, noise_keys: Tensor, k: int) -> Samples:
        encoded = ReferenceTokens.of(reference_groups(references, len(noise_keys)), tokenizer)
        samples = strategy(replace(engine, watched=encoded.tokens.to(engine.device)), noise_keys, k)
        if samples.reference_probs is None:  # a user's strategy may build its rows in another way
            return samples
        tokens, ends = (each.repeat_interleave(noise_keys.shape[1], 0).to(engine.device) for each in encoded)
        is_unknown = (tokens < 0) | (tokens >= samples["vocab_size"][:, None])
        probs = samples.reference_probs.masked_fill(is_unknown[:, None, :, None], 0)
        return replace(samples, reference_tokens=tokens, reference_ends=ends, reference_probs=probs)

    return search
