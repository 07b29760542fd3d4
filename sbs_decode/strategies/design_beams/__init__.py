"""Beams whose survivors are drawn by a fixed-size sampling design, and weighted by its marginals."""

from sbs_decode.strategies.design_beams.conditional_poisson import conditional_poisson_beam_search
from sbs_decode.strategies.design_beams.systematic import systematic_beam_search

__all__ = ["conditional_poisson_beam_search", "systematic_beam_search"]
