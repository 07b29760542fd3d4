import json
import signal

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from sbs_decode.cli.formats import mbr_line, nbest_lines
from sbs_decode.jobs import progress

ARGUMENTS = [
    "sample",
    "t5",
    "-f",
    "lines.txt",
    "--seed",
    0,
    "-k",
    6,
    "--max-new-tokens",
    5,
    "--temperature",
    2,
]


@pytest.fixture
def records(command):
    return [json.loads(line) for line in command(*ARGUMENTS)[1].splitlines()]


def test_mbr_writes_the_text_with_the_best_expected_chrf_on_each_line(command, records):
    def expected_chrf(text, samples):
        return sum(each["weight"] * sacrebleu.sentence_chrf(text, [each["text"]]).score for each in samples)

    lines = command(*ARGUMENTS, "--format", "mbr")[1].split("\n")
    assert (lines.pop(), lines[2]) == ("", "")
    for text, record in zip(lines, records, strict=True):
        if samples := record["samples"]:
            assert text in [each["text"] for each in samples]
            best = max(expected_chrf(each["text"], samples) for each in samples)
            assert expected_chrf(text, samples) == pytest.approx(best, abs=1e-3)


def test_mbr_never_shifts_a_line_when_it_is_stopped(command, searches):
    whole = command(*ARGUMENTS, "--format", "mbr")[1].splitlines()
    searches.clear()
    searches.before = lambda batch: len(searches) == 2 and signal.raise_signal(signal.SIGTERM)
    assert command(*ARGUMENTS, "--format", "mbr", "--batch-size", 2)[1].splitlines() == whole[:3]


def test_nbest_lists_each_inputs_outputs_from_the_likeliest(command, records):
    entries = [line.split(" ||| ") for line in command(*ARGUMENTS, "--format", "nbest")[1].splitlines()]
    assert [int(entry[0]) for entry in entries] == [i for i in range(7) for _ in range(1 if i == 2 else 6)]
    samples = sorted(records[0]["samples"], key=lambda each: each["log_prob"], reverse=True)
    for (_, text, features, score), each in zip(entries[:6], samples, strict=True):
        assert (text, float(score)) == (each["text"], each["log_prob"])
        assert features.split() == ["LogProb=", score, "Weight=", str(each["weight"])]


@given(st.text("a| \n\r\x0b\x85\u2028"))
def test_no_output_shifts_a_line_or_a_field(text):
    record = {"line": 1, "mbr": text, "samples": [{"text": text, "log_prob": -1.0, "weight": 1.0}]}
    [line], [entry] = mbr_line(record).splitlines(), nbest_lines(record).splitlines()
    _, escaped, _, _ = entry.split("|||")
    assert line.split() == escaped.replace("&#124;", "|").split() == text.split()


def test_a_log_gets_ever_rarer_plain_lines(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 10)
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    with progress.progress_bar("Sampling", 1100, 100) as advance:
        while now < 1000:
            now += 1
            advance(1)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Sampling: 110/1100, 0:00:10 elapsed, 0:16:30 left"
    assert [int(line.split()[1].split("/")[0]) - 100 for line in lines[1:]] == [
        20,
        40,
        80,
        160,
        320,
        620,
        920,
        1000,
    ]


@pytest.mark.parametrize("name", ["mbr", "nbest"])
def test_a_format_without_marks_says_which_lines_were_cut_off(command, name):
    arguments = ["sample", "t5", "a", "", "b", "--format", name, "--max-new-tokens", 2]
    notes = command(*arguments, "--min-new-tokens", 2)[2]
    assert "--max-new-tokens cut off some candidates for 2 of the inputs (line 1, 3)" in notes
    assert ("cut off the chosen output for 2 of the inputs (line 1, 3)" in notes) == (name == "mbr")
    assert command(*arguments, "--set", "eos_token_id=[0,1,2,3,4]")[2] == ""
