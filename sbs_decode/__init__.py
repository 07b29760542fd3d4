"""Distinct sequences from any model, as an exact sample without replacement."""
