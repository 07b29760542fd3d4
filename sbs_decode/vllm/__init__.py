"""Sampling in rounds from a vLLM server, or from a vLLM engine in this process."""
