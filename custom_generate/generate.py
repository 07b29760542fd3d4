"""Stochastic beam search for `model.generate(..., custom_generate=REPOSITORY, trust_remote_code=True)`."""

from sbs_decode.hf.generate.plugin import custom_generate as generate

__all__ = ["generate"]
