"""Distinct sequences from any model, as an exact sample without replacement."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0.dev0"

if TYPE_CHECKING:
    from sbs_decode.dispatch import extend as extend
    from sbs_decode.dispatch import sample as sample
    from sbs_decode.estimators.intervals import Estimate as Estimate
    from sbs_decode.estimators.mbr import minimum_bayes_risk as minimum_bayes_risk
    from sbs_decode.estimators.metrics import expected_score as expected_score
    from sbs_decode.grammars.grammar import Grammar as Grammar
    from sbs_decode.hf.engine.optimizing import optimize as optimize
    from sbs_decode.hf.generate.plugin import install as install
    from sbs_decode.hf.generate.stateful import StatefulLogitsProcessor as StatefulLogitsProcessor
    from sbs_decode.hf.processor import StochasticBeamLogitsProcessor as StochasticBeamLogitsProcessor
    from sbs_decode.hf.scoring import rescore as rescore
    from sbs_decode.samples import Samples as Samples
    from sbs_decode.search.prefixes import Prefixes as Prefixes
    from sbs_decode.search.sequence_model import SequenceModel as SequenceModel
    from sbs_decode.strategies.stochastic_beam import stochastic_beam_search as stochastic_beam_search
    from sbs_decode.vllm.engine import VLLM as VLLM

# Names load on first use, because importing torch and transformers takes seconds.
_MODULES = {
    "Estimate": "estimators.intervals",
    "Grammar": "grammars.grammar",
    "Prefixes": "search.prefixes",
    "Samples": "samples",
    "SequenceModel": "search.sequence_model",
    "StatefulLogitsProcessor": "hf.generate.stateful",
    "StochasticBeamLogitsProcessor": "hf.processor",
    "VLLM": "vllm.engine",
    "expected_score": "estimators.metrics",
    "extend": "dispatch",
    "install": "hf.generate.plugin",
    "minimum_bayes_risk": "estimators.mbr",
    "optimize": "hf.engine.optimizing",
    "rescore": "hf.scoring",
    "sample": "dispatch",
    "stochastic_beam_search": "strategies.stochastic_beam",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
