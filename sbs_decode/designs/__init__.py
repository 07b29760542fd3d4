"""Designs that draw exactly k of n units with known inclusion probabilities, on torch alone."""

from .base import Design
from .brewer import Brewer
from .conditional_poisson import ConditionalPoisson
from .estimators import horvitz_thompson, horvitz_thompson_variance
from .gumbel_top_k import DrawByDraw, GumbelTopK
from .inclusion import inclusion_probabilities, log_inclusion_probabilities, sigmoid_topk
from .pareto import Pareto
from .pivotal import Pivotal
from .sampford import Sampford
from .systematic import Systematic

__all__ = [
    "Brewer",
    "ConditionalPoisson",
    "Design",
    "DrawByDraw",
    "GumbelTopK",
    "Pareto",
    "Pivotal",
    "Sampford",
    "Systematic",
    "horvitz_thompson",
    "horvitz_thompson_variance",
    "inclusion_probabilities",
    "log_inclusion_probabilities",
    "sigmoid_topk",
]
