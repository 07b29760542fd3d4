"""`-o FILE`: resuming, refusing, and leaving others' files alone."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sbs_decode.jobs import journal

SAMPLE = ["sample", "t5", "-f", "lines.txt", "-k", 3, "--max-new-tokens", 4, "--batch-size", 2]
EVALUATE = ["evaluate", "t5", "lines.txt", "references.txt", *SAMPLE[4:]]
RUNS = {
    "sample": SAMPLE,
    "mbr": [*SAMPLE, "--format", "mbr"],
    "nbest": [*SAMPLE, "--format", "nbest"],
    "evaluate": EVALUATE,
    "table": [*EVALUATE, "--format", "table"],
}
RELEASED = Path(__file__).parents[1] / "format_1"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results" / "out"


def records_file(out):
    return beside if (beside := out.with_name("out.records.jsonl")).exists() else out


def seed_of(out):
    return json.loads(records_file(out).read_text().partition("\n")[0])["settings"]["seed"]


def visible_files(out):
    return {path.name: path.read_bytes() for path in out.parent.glob("[!.]*")}


@pytest.mark.parametrize("arguments", RUNS.values(), ids=RUNS)
def test_a_stopped_run_with_a_random_seed_resumes_to_what_standard_output_gets(
    command, searches, out, arguments
):
    searches.before = lambda batch: len(searches) == 2 and signal.raise_signal(signal.SIGTERM)
    assert command(*arguments, "-o", out) == (143, "", "")
    assert records_file(out).read_text().count("\n") == 4
    searches.before = lambda batch: None
    status, printed, notes = command(*arguments, "-o", out)
    assert (status, printed) == (0, "")
    finished = visible_files(out)
    assert command(*arguments, "-o", out) == (0, "", notes)
    assert (len(searches), visible_files(out)) == (3, finished)
    assert command(*arguments, "--seed", seed_of(out)) == (0, out.read_text(), notes)


@pytest.mark.parametrize("arguments", [SAMPLE, EVALUATE], ids=["sample", "evaluate"])
def test_a_file_cut_at_any_byte_resumes_to_the_same_bytes(command, out, arguments):
    arguments = [*arguments, "--seed", 0, "-o", out]
    command(*arguments)
    whole = out.read_bytes()
    for size in (0, 5, 100, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1):
        os.truncate(out, size)
        assert command(*arguments) == (0, "", "")
        assert out.read_bytes() == whole


@pytest.mark.slow
def test_a_run_resumes_after_kill_9(command, out, tmp_path):
    (tmp_path / "many").write_text("a b c\nb\nc a\n" * 20)
    arguments = [*map(str, [*SAMPLE, "-f", tmp_path / "many", "--batch-size", 1])]
    with subprocess.Popen([sys.executable, "-m", "sbs_decode", *arguments, "-o", out]) as process:
        while process.poll() is None and not (out.exists() and b"\n" in out.read_bytes()):
            time.sleep(0.005)
        process.kill()
    assert 0 < out.read_text().count("\n") < 60
    assert command(*arguments, "-o", out) == (0, "", "")
    assert out.read_text() == command(*arguments, "--seed", seed_of(out))[1]


@pytest.mark.parametrize("writes", range(5))  # three batches, the blank line, and the sorted copy
def test_a_full_disk_is_named_and_loses_nothing(command, out, monkeypatch, writes):
    arguments, calls = [*SAMPLE, "--seed", 0], iter(range(writes))

    def fsync(descriptor):
        if next(calls, None) is None:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert command(*arguments, "-o", out) == (
            1,
            "",
            f"sbs-decode: error: {out}: No space left on device\n",
        )
    assert command(*arguments, "-o", out)[0] == 0
    assert out.read_text() == command(*arguments)[1]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (SAMPLE, [*SAMPLE, "--seed", 1], "seed was 0 and is now 1"),
        (SAMPLE, [*SAMPLE, "--top-k", 2], "top_k was None and is now 2"),
        (SAMPLE, [*SAMPLE, "-f", "references.txt"], "inputs_digest was"),
        (SAMPLE, ["sample", "llama", *SAMPLE[2:]], "model_revision was"),
        (SAMPLE, EVALUATE, "level was None"),
        (SAMPLE, RUNS["mbr"], "was not written by this run"),
        (RUNS["mbr"], RUNS["nbest"], "mbr was 'chrf'"),
        (RUNS["nbest"], SAMPLE, "was not written by sbs-decode"),
        (RUNS["nbest"], [*SAMPLE, "--format", "table"], "was not written by this run"),
        (EVALUATE, [*EVALUATE[:3], "lines.txt", *EVALUATE[4:]], "inputs_digest was"),
    ],
)
def test_another_run_leaves_the_file_as_it_is(command, out, first, second, cause):
    command(*first, "--seed", 0, "-o", out)
    before = visible_files(out)
    status, _, err = command(*second, "-o", out)
    assert (status, visible_files(out)) == (1, before)
    assert cause in err
    assert err.endswith("choose another --output\n")


def test_the_model_may_move_and_the_batch_size_change(command, out, tmp_path):
    command(*SAMPLE, "-o", out)
    os.truncate(out, out.stat().st_size // 2)
    moved = shutil.copytree("t5", tmp_path / "moved")
    assert command("sample", moved, *SAMPLE[2:], "--batch-size", 5, "-o", out)[0] == 0
    assert [json.loads(line)["line"] for line in out.read_text().splitlines()] == [*range(1, 8)]


FOREIGN = {
    "notes": b"my notes\n",
    "no line end": b"my notes",
    "json": b'{"line": 1}\n',
    "blank": b"\n",
    "our first field": b'{"format_version": 1, "notes": "mine"}',
    "our first field, cut": b'{"format_version": 1, "notes": "mi',
    "our first fields": b'{"format_version": 1, "line": 1, "notes": "mine"}',
    "our first fields, and more": b'{"format_version": 1, "line": 1} and my notes',
    "our fields": b'{"format_version": 1, "model_revision": 1, "inputs_digest": 2, "settings": 3}\n',
    "one released record": (RELEASED / "sample.jsonl").read_bytes().partition(b"\n")[0],
    **{
        path.name: path.read_bytes() for path in [RELEASED / "sample.jsonl", RELEASED / "out/diversity.jsonl"]
    },
}


@pytest.mark.parametrize("name", ["sample", "mbr"])
@pytest.mark.parametrize("content", FOREIGN.values(), ids=FOREIGN)
def test_a_file_that_is_not_ours_is_never_overwritten(command, searches, out, name, content):
    out.parent.mkdir()
    out.write_bytes(content)
    status, _, err = command(*RUNS[name], "-o", out)
    assert (status, searches, visible_files(out)) == (1, [], {"out": content})
    assert "It is left as it is" in err


def test_the_only_record_of_another_run_is_kept_without_its_line_end(command, out):
    command("sample", "t5", "a", "-o", out)
    out.write_text(record := out.read_text().rstrip())
    assert (command("sample", "t5", "b", "-o", out)[0], out.read_text()) == (1, record)


def test_edited_hypotheses_are_not_overwritten(command, out):
    command(*RUNS["mbr"], "-o", out)
    out.write_text(edited := "Post-edited " + out.read_text())
    assert (command(*RUNS["mbr"], "-o", out)[0], out.read_text()) == (1, edited)


def test_a_repeated_record_is_named(command, out):
    command(*SAMPLE, "-o", out)
    out.write_text(out.read_text() + out.read_text().splitlines(keepends=True)[1])
    assert f"line 8 of {out} repeats the result on line 2" in command(*SAMPLE, "-o", out)[2]


def test_a_second_run_cannot_write_at_the_same_time(command, out):
    with journal.locked(out):
        assert "another run is writing" in command(*SAMPLE, "-o", out)[2]


def test_a_link_is_followed_and_a_folder_refused(command, out, tmp_path):
    (tmp_path / "link").symlink_to(out)
    assert command(*SAMPLE, "-o", tmp_path / "link")[0] == 0
    assert ((tmp_path / "link").is_symlink(), out.read_text().count("\n")) == (True, 7)
    assert "is not a regular file" in command(*SAMPLE, "-o", tmp_path)[2]
