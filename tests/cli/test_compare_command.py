import json
import math
from pathlib import Path

import pytest
import torch

from sbs_decode.estimators.bootstrap import bootstrap_interval

RELEASED = Path(__file__).parents[1] / "format_1"


@pytest.fixture
def evaluated(command, tmp_path):
    def evaluated(name, options="", files="lines.txt references.txt"):
        path = tmp_path / name
        arguments = f"evaluate t5 {files} -k 4 --max-new-tokens 4 --seed 0 {options} -o {path}"
        assert command(*arguments.split())[0] == 0
        return path

    return evaluated


def records(path):
    return [*map(json.loads, path.read_text().splitlines())]


def test_it_gives_both_intervals_and_says_which_is_which(command, evaluated):
    paths = evaluated("a"), evaluated("b", "--temperature 0.3 --seed 1 --prefix a")
    status, out, err = command("compare", *paths)
    assert (status, err) == (0, "")
    found, (*first, first_mean), (*second, second_mean) = json.loads(out), *map(records, paths)
    for metric in ("bleu", "chrf", "entropy"):
        ours, a, b = found[metric], first_mean[metric], second_mean[metric]
        assert ours["difference"] == a["value"] - b["value"]
        below = math.hypot(a["value"] - a["interval"][0], b["interval"][1] - b["value"])
        assert ours["sampling_interval"][0] == pytest.approx(ours["difference"] - below)
        gaps = [x[metric]["value"] - y[metric]["value"] for x, y in zip(first, second, strict=True)]
        limit = math.inf if metric == "entropy" else 100
        ends = bootstrap_interval(torch.tensor(gaps, dtype=torch.float64), 0.95, limits=(-limit, limit))
        assert ours["bootstrap_interval"] == pytest.approx([*map(float, ends)])
    assert found["second"]["settings"]["temperature"] == 0.3

    _, table, _ = command("compare", *paths, "--format", "table")
    assert "[{:+.2f}, {:+.2f}]".format(*found["chrf"]["sampling_interval"]) in table
    assert "sampling noise:   95% interval for these 6 sentences" in table
    assert "paired bootstrap: 95% interval for other sentences" in table


def test_a_file_compares_the_same_however_it_was_saved(command, evaluated):
    first, second = evaluated("a"), evaluated("b", "--seed 1")
    expected = command("compare", first, second)
    second.write_bytes(("\ufeff" + "\r\n\r\n".join(second.read_text().splitlines()[::-1])).encode())
    assert command("compare", first, second) == expected


def test_the_fitted_interval_in_a_file_of_release_0_2_is_replaced(command, evaluated):
    first, second = evaluated("a"), evaluated("b", "--seed 1")
    expected = command("compare", first, second)
    *sentences, mean = records(second)
    for record in sentences:
        record["state"]["bleu"]["allowance"] = ["0.1", "0.1"]
    mean["bleu"]["interval"] = [mean["bleu"]["value"]] * 2
    second.write_text("\n".join(map(json.dumps, [*sentences, mean])))
    assert command("compare", first, second) == expected

    second.write_text(second.read_text().replace('"distances": [', '"distances": [1, ', 1))
    assert "is damaged" in command("compare", first, second)[2]


def test_a_released_file_opens(command):
    status, out, _ = command("compare", *[RELEASED / "evaluate.jsonl"] * 2)
    assert (status, json.loads(out)["bleu"]["difference"]) == (0, 0)


@pytest.mark.parametrize(
    ("options", "files", "message"),
    [
        ("", "lines.txt lines.txt", "different references"),
        ("--level 0.9", "lines.txt references.txt", "levels 0.95 and 0.9"),
        ("--tokenize char", "lines.txt references.txt", "tok:char"),
    ],
)
def test_runs_that_differ_in_more_than_the_system_are_refused(command, evaluated, options, files, message):
    status, out, err = command("compare", evaluated("a"), evaluated("b", options, files))
    assert (status, out) == (1, "")
    assert message in err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"line": 2', '"line": 9'), "only one of them has line 2"),
        (lambda text: text.replace('"red cat"', '"dog"'), "inputs differ on line 1"),
        (lambda text: text + text, "repeats sentence 1"),
        (lambda text: text.split("\n", 1)[1], "holds 3 sentences, and its run had 4"),
        (lambda text: text.rsplit("\n", 2)[0], "has 0 records of means"),
        (lambda text: text[:-30], "is damaged"),
        (lambda text: text.replace('"value": 0.0', '"value": "none"'), "line 2 of"),
        (lambda _: (RELEASED / "sample.jsonl").read_text(), "not a record of"),
    ],
)
def test_other_files_are_refused(command, tmp_path, change, message):
    (tmp_path / "b").write_text(change((RELEASED / "evaluate.jsonl").read_text()))
    status, out, err = command("compare", RELEASED / "evaluate.jsonl", tmp_path / "b")
    assert (status, out) == (1, "")
    assert message in err


def test_it_says_how_much_of_each_run_was_cut_off(command, evaluated):
    paths = evaluated("a"), evaluated("b", "--min-new-tokens 4")
    found, cut = json.loads(command("compare", *paths)[1]), records(paths[0])[-1]["truncated_mass"]
    assert [found[side]["truncated_mass"] for side in ("first", "second")] == pytest.approx([cut, 1])
    table = " ".join(command("compare", *paths, "--format", "table")[1].split())
    assert f"cut off {cut:.1%} 100.0% {cut - 1:+.1%}" in table
