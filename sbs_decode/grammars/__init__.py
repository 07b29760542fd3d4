"""Grammars, as llguidance compiles and matches them."""
