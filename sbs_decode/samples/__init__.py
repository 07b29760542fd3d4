"""`Samples`: the result of sampling, and how it is selected, joined, shown and stored."""

from sbs_decode.samples.samples import Samples

__all__ = ["Samples"]
