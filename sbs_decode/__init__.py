"""Distinct sequences from any model, as an exact sample without replacement."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sbs_decode.decisions import minimum_bayes_risk as minimum_bayes_risk
    from sbs_decode.hf.extending import extend as extend
    from sbs_decode.hf.linear import optimize as optimize
    from sbs_decode.hf.plugin import install as install
    from sbs_decode.hf.processor import StochasticBeamLogitsProcessor as StochasticBeamLogitsProcessor
    from sbs_decode.hf.sampling import sample as sample
    from sbs_decode.hf.scoring import rescore as rescore
    from sbs_decode.intervals import Estimate as Estimate
    from sbs_decode.metrics import expected_score as expected_score
    from sbs_decode.prefixes import Prefixes as Prefixes
    from sbs_decode.prefixes import SequenceModel as SequenceModel
    from sbs_decode.samples import Samples as Samples
    from sbs_decode.search import stochastic_beam_search as stochastic_beam_search

# Names load on first use, because importing torch and transformers takes seconds.
_MODULES = {
    "Estimate": "intervals",
    "Prefixes": "prefixes",
    "Samples": "samples",
    "SequenceModel": "prefixes",
    "StochasticBeamLogitsProcessor": "hf.processor",
    "expected_score": "metrics",
    "extend": "hf.extending",
    "install": "hf.plugin",
    "minimum_bayes_risk": "decisions",
    "optimize": "hf.linear",
    "rescore": "hf.scoring",
    "sample": "hf.sampling",
    "stochastic_beam_search": "search",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
