"""Distinct sequences from any model, as an exact sample without replacement."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sbs_decode.hf.linear import optimize as optimize
    from sbs_decode.hf.plugin import install as install
    from sbs_decode.hf.processor import StochasticBeamLogitsProcessor as StochasticBeamLogitsProcessor
    from sbs_decode.hf.sampling import sample as sample
    from sbs_decode.prefixes import Prefixes as Prefixes
    from sbs_decode.prefixes import SequenceModel as SequenceModel
    from sbs_decode.samples import Samples as Samples
    from sbs_decode.search import stochastic_beam_search as stochastic_beam_search

# Names load on first use, because importing torch and transformers takes seconds.
_MODULES = {
    "Prefixes": "prefixes",
    "Samples": "samples",
    "SequenceModel": "prefixes",
    "StochasticBeamLogitsProcessor": "hf.processor",
    "install": "hf.plugin",
    "optimize": "hf.linear",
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
