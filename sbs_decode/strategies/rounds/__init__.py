"""An exact sample without replacement from an engine that only continues prefixes."""

from sbs_decode.strategies.rounds.batch import sample_in_rounds
from sbs_decode.strategies.rounds.interface import Continuation, Continue, Request

__all__ = ["Continuation", "Continue", "Request", "sample_in_rounds"]
