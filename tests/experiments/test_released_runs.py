"""Runs that an earlier release wrote still redraw."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from tiny_runs import rounded

from sbs_decode.cli import main

RELEASED = Path(__file__).parents[1] / "format_1"
EXPERIMENTS = ["diversity", "estimation"]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    for name in EXPERIMENTS:
        monkeypatch.setattr(f"sbs_decode.experiments.{name}.save_figure", lambda draw, stem: [])
        Path(f"out/{name}.csv").unlink()


def results(path):
    return {result["id"]: result for result in map(json.loads, Path(path).read_text().splitlines())}


def beams(result):
    return [
        [each["method"], each["log_probs"], [result["texts"][output] for output in each["outputs"]]]
        for each in result["searches"]
        if each["method"] != "sampling"
    ]


def table(path):
    def cell(text):
        return text if not text or text[0].isalpha() else float(text)

    rows = csv.DictReader(Path(path).read_text().splitlines())
    return [{name: cell(text) for name, text in row.items()} for row in rows]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_released_run_redraws(name):
    assert main([name, "config.yaml", "--redraw"]) == 0
    released = table(RELEASED / f"out/{name}.csv")
    redrawn = [{column: row[column] for column in released[0]} for row in table(f"out/{name}.csv")]
    assert [row for row in released if rounded(row) not in redrawn] == []


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_run_under_other_rules_gets_no_results_of_ours(name, capsys):
    raw = Path(f"out/{name}.jsonl")
    raw.write_bytes(first := raw.read_bytes().splitlines(keepends=True)[0])
    assert (main([name, "config.yaml"]), raw.read_bytes()) == (1, first)
    assert "(decoding_version was 1 and is now 2)" in capsys.readouterr().err


def test_a_released_run_on_chinese_files_is_redrawn_once_its_language_is_given(capsys):
    chinese = [result | {"reference": "红色的cat"} for result in results("out/diversity.jsonl").values()]
    Path("out/diversity.jsonl").write_text("".join(json.dumps(result) + "\n" for result in chinese))
    assert main(["diversity", "config.yaml", "--redraw"]) == 1
    assert "--target-lang" in capsys.readouterr().err
    assert main(["diversity", "config.yaml", "--redraw", "--source-lang", "en", "--target-lang", "zh"]) == 0
    assert max(row["max_bleu"] for row in table("out/diversity.csv")) > 0


def test_a_new_run_keeps_eos_as_text_and_makes_room_for_a_long_reference():
    assert main(["diversity", "config.yaml", "--out", "new"]) == 0
    released, new = results("out/diversity.jsonl"), results("new/diversity.jsonl")
    assert [key for key in sorted(new) if beams(new[key]) != rounded(beams(released[key]))] == ["2", "4"]
    assert (released["4"]["length_limit"], new["4"]["length_limit"]) == (14, 2 * 17 + 10)
