import runpy
from pathlib import Path

import pytest
import torch


@pytest.mark.download
def test_the_example_draws_distinct_items_and_shows_that_masking_is_not_conditioning():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "catalogue.py"))
    assert example["conditioned"].keys() == example["masked"].keys() == set(example["CATALOGUE"])
    assert example["masked"]["the Alps"] > 10 * example["conditioned"]["the Alps"]


def test_the_recommender_script_trains_and_reports(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    import measure_catalogue

    (tmp_path / "items.txt").write_text("0 1\n0 2\n3 1\n")
    (tmp_path / "histories.txt").write_text("0 1 2\n2 0 1 0\n" * 8)
    monkeypatch.setattr(measure_catalogue, "CUSTOMERS", {3: 16})
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--steps", "2", "--parts", "decoders"])
    measure_catalogue.main()
    [row] = [line for line in capsys.readouterr().out.splitlines() if "| Masked |" in line]
    assert row.endswith("| 3 | 3 | 1.000 ± 0.000 |")  # every item is drawn
