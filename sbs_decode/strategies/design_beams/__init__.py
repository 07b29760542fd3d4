"""Beams whose survivors are drawn by a fixed-size sampling design, and weighted by its marginals."""
