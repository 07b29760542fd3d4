"""Estimates from a sample without replacement: weights, intervals, metrics, voting, MBR and REINFORCE."""

from sbs_decode.estimators.weights import beam_search_estimate, monte_carlo_estimate

__all__ = ["beam_search_estimate", "monte_carlo_estimate"]
