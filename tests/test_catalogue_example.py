import runpy
from pathlib import Path

import pytest


@pytest.mark.download
def test_the_example_draws_distinct_items_and_shows_that_masking_is_not_conditioning():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "catalogue.py"))
    assert example["conditioned"].keys() == example["masked"].keys() == set(example["CATALOGUE"])
    assert example["masked"]["the Alps"] > 10 * example["conditioned"]["the Alps"]
