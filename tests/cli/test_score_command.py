import json
import math
import re
import sys
from pathlib import Path

import pytest
import sacrebleu
import torch

from sbs_decode import Samples
from sbs_decode.errors import InputError
from sbs_decode.text.answers import is_exact_match

TESTS = Path(__file__).parents[1]
RECORDS, REFERENCES = TESTS / "records", TESTS / "format_1" / "reference.txt"
DRAW = "-k 4 --seed 0 --max-new-tokens 3"
ALL = "--metric bleu --metric ter --metric corpus-chrf --metric exact --metric own:length --pass-at 1 3"
OWN = """
calls, fails_on = [], None

def length(texts, references, sources):
    print("noise")
    calls.append([*zip(texts, references, sources)])
    if fails_on in sources:
        raise KeyError("no credit")
    return [len(text) for text in texts]

length.bounds = (0, 20)
def short(texts, *_): return [1.0]
def nested(texts, *_): return [[1.0, 2.0] for _ in texts]
def nan(texts, *_): return [float("nan") for _ in texts]
def words(texts, *_): return ["1" for _ in texts]
def half(texts, *_): return [0.5 for _ in texts]
async def later(texts, *_): return [1 for _ in texts]
"""


@pytest.fixture
def sh(command, saved_models, tmp_path, monkeypatch):
    """Run a command line in a folder with a model, its files, and a module of metrics."""
    for name in ("t5", "lines.txt", "references.txt"):
        (tmp_path / name).symlink_to(saved_models / name)
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])

    def sh(line, fails=False):
        status, out, err = command(*line.split())
        assert bool(status) == fails, err
        return err if fails else out if "table" in line or "mbr" in line else records(out)

    yield sh
    sys.modules.pop("own", None)


def records(text):
    return [*map(json.loads, text.splitlines())]


def write(name, rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def numbers(record, names):
    fields = [record[name][key] for name in names for key in ("interval", "bounds")]
    return [record[name]["value"] for name in names] + [end for field in fields for end in field]


@pytest.mark.parametrize("distinct", ["tokens", "text"])
def test_evaluate_is_sample_followed_by_score(sh, distinct):
    sh(f"sample t5 -f lines.txt {DRAW} --distinct {distinct} -o drawn")
    options = f"{DRAW} --distinct {distinct} {ALL} --no-control-variates --keep-outputs"
    sh(f"evaluate t5 lines.txt references.txt {options} -o kept")
    at_once = records(Path("kept").read_text())
    names = at_once[0]["settings"]["metrics"]
    assert names == ["bleu", "ter", "corpus-chrf", "exact", "own:length", "pass@1", "pass@3"]
    assert any("draws" in record for record in at_once) == (distinct == "text")
    for file in ("drawn", "kept"):
        for ours, theirs in zip(
            sh(f"score {file} references.txt {ALL} --batch-size 4"), at_once, strict=True
        ):
            assert numbers(ours, names) == pytest.approx(numbers(theirs, names), abs=1e-6)
            assert not any(name.startswith("input_") for name in ours)
    assert at_once[-1]["pass@1"] == at_once[-1]["exact"]


def test_with_one_output_corpus_scores_are_sacrebleus(sh):
    outputs = ["The cat sat on the mat.", "", "Caf\xe9 au lait, please", "a b"]
    references = [["The cat sat on a mat.", "Nothing.", "Caf\xe9, please", "b"], ["A cat sat.", "", "", "a"]]
    for name, lines in zip(("out", "first", "second"), (outputs, *references), strict=True):
        Path(name).write_text("\n".join(lines), encoding="utf-8")
    *_, mean = sh("score out first second --metric corpus-bleu --metric corpus-chrf --metric ter")
    streams = [[text or None for text in stream] for stream in references]
    for name, metric in {"corpus-bleu": sacrebleu.BLEU(), "corpus-chrf": sacrebleu.CHRF()}.items():
        assert mean[name]["value"] == pytest.approx(metric.corpus_score(outputs, streams).score)
        assert mean[name]["interval"] == pytest.approx([mean[name]["value"]] * 2)
        assert mean["signatures"][name] == str(metric.get_signature())

    drawn = sh("sample t5 -f lines.txt -k 1 --seed 1 --min-new-tokens 12 --max-new-tokens 12")
    write("drawn", drawn)
    texts = [record["samples"][0]["text"] for record in drawn if record["samples"]]
    expected = sacrebleu.corpus_bleu(texts, [[*filter(None, Path("references.txt").read_text().split("\n"))]])
    found = sh("score drawn references.txt --metric corpus-bleu")[-1]["corpus-bleu"]["value"]
    assert 0 < found == pytest.approx(expected.score)


def test_corpus_scores_weigh_the_counts(sh):
    [record] = sh("sample t5 a -k 6 --seed 0 --max-new-tokens 6")
    write("drawn", [record])
    Path("reference").write_text("a b a")
    metric = sacrebleu.BLEU()
    scores = [
        (each["weight"], metric.corpus_score([each["text"]], [["a b a"]])) for each in record["samples"]
    ]
    counts, totals = (
        [sum(w * getattr(each, name)[n] for w, each in scores) for n in range(4)]
        for name in ("counts", "totals")
    )
    expected = metric.compute_bleu(counts, totals, round(1e6 * totals[0]), 3_000_000, "exp").score
    assert sh("score drawn reference --metric corpus-bleu")[-1]["corpus-bleu"]["value"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("text", "reference", "pattern", "expected"),
    [
        (" Paris\n", "Paris", None, True),
        ("paris", "Paris", None, False),
        ("Cafe\u0301", "Caf\xe9", None, True),
        ("2 + 3 = 5.", "5", r"\d+", True),
        ("5, or rather 6", "5", r"\d*", False),
        ("So 18", "9 * 2 = 18\n#### 18", r"\d+", True),
        ("The answer is B.", "B", r"is (\w)|^(\w)$", True),
        ("B", "B", r"is (\w)", False),
        ("2.50", "2.5", None, True),
        ("0.00001", "1e-05", None, True),
        ("It is 7.0", "7", r"[\d.]+", True),
        ("0011", "11", None, False),
    ],
)
def test_exact_match(text, reference, pattern, expected):
    assert is_exact_match(text, [reference], pattern and re.compile(pattern)) == expected


@pytest.mark.parametrize("reference", ["-3", "7.5", "so\n#### 1,000", "3/4", ".5", r"\frac{1}{2}"])
def test_a_pattern_may_not_read_part_of_a_number(sh, reference):
    rows = [{"out": "5", "gold": each} for each in ("It is $5.", r"2 + 3 = \boxed{5}", reference)]
    write("answers", rows)
    command = "score answers --field out --reference-field gold --extract [0-9]+"
    assert "reference of line 3" in sh(command, fails=True)
    write("answers", rows[:2])
    assert sh(command)[-1]["exact"]["value"] == 1


def test_references_come_from_a_field_and_fields_are_carried(sh):
    write("questions", [{"q": "a", "exact": 1, "input": ["b", "a a"], "gold": {"n": 7.0}}] * 2)
    sh("sample t5 -f questions --field q -k 30 --max-new-tokens 2 -o drawn")
    first, _, mean = sh("score drawn --reference-field input --pass-at 5")
    outputs = records(Path("drawn").read_text())[0]["samples"]
    accuracy = sum(math.exp(each["log_mass"]) for each in outputs if each["text"] in ("b", "a a"))
    assert 0 < mean["exact"]["value"] == pytest.approx(accuracy)
    assert mean["pass@5"]["interval"] == pytest.approx([1 - (1 - accuracy) ** 5] * 2)
    assert (first["input_exact"], first["gold"]) == (1, {"n": 7})
    sh("score drawn --reference-field gold.n --metric own:length")
    assert sys.modules["own"].calls[0][0][1:] == ("7", "a")
    assert "line 1 of drawn has no field 'answer'" in sh("score drawn --reference-field answer", fails=True)


def test_each_triple_is_scored_once_in_batches(sh):
    Path("same").write_text("a\nb\n" * 5)
    sh(f"sample t5 -f same {DRAW} --distinct tokens -o drawn")
    sh("score drawn same --metric own:length --batch-size 3")
    calls = sys.modules["own"].calls
    drawn = records(Path("drawn").read_text())
    wanted = {
        (each["text"], record["input"], record["input"]) for record in drawn for each in record["samples"]
    }
    assert sorted(triple for call in calls for triple in call) == sorted(wanted)
    assert 1 < len(calls) <= 4


def test_a_failure_keeps_the_scores_so_far_and_the_run_resumes(sh, command):
    sh(f"sample t5 -f lines.txt {DRAW} -o drawn")
    line = "score drawn --metric own:length --batch-size 2"
    expected, own = sh(line), sys.modules["own"]
    own.fails_on = "a"
    error = sh(f"{line} -o scores", fails=True)
    assert "own:length failed on the batch of lines 4 to 5: KeyError: 'no credit' (" in error
    assert "own.py, line 8)" in error
    assert records(Path("scores").read_text()) == expected[:2]
    table = command(*line.split(), "--format", "table", "--no-lines")[1]
    assert [row.split()[0] for row in table.splitlines()] == ["line", "1", "2"]

    own.fails_on, own.calls = None, []
    sh(f"{line} -o scores")
    assert records(Path("scores").read_text()) == expected
    assert {source for call in own.calls for *_, source in call}.isdisjoint({"a b c a b", "b"})
    Path("own.py").write_text(OWN.replace("len(text)", "0"))
    assert "was scored in another way" in sh(f"{line} -o scores", fails=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--metric own:short", "it returned 1 values for"),
        ("--metric own:nested", "it returned [1.0, 2.0] for"),
        ("--metric own:nan", "it returned nan for"),
        ("--metric own:words", "it returned '1' for"),
        ("--metric own:later", "it returned <coroutine"),
        ("--metric own:missing", "cannot be loaded: AttributeError"),
        ("--metric own:calls", "is no function"),
        ("--metric absent:f", "cannot be loaded: ModuleNotFoundError"),
        ("--metric own.py:length", "as in judge:score for judge.py"),
        ("--metric own:half --pass-at 2", "pass@n needs True or False"),
        ("--metric bleu", "bleu needs references"),
        ("references.txt --pass-at 5", "the sample has k=4"),
        ("references.txt --metric bleu --pass-at 2", "right or wrong"),
        ("references.txt --metric bleu --extract a", "for --metric exact"),
        ("references.txt --extract (", "is no regular expression"),
        ("own.py", "line 1 has no reference, but outputs in drawn"),
    ],
)
def test_mistakes_are_named(sh, options, message):
    sh(f"sample t5 -f lines.txt {DRAW} -o drawn")
    assert message in sh(f"score drawn {options}", fails=True)


def test_code_named_in_a_file_is_never_imported(sh):
    sh(f"evaluate t5 lines.txt references.txt {DRAW} --metric own:length --keep-outputs -o kept")
    del sys.modules["own"]
    sh("score kept references.txt")
    assert sh("compare kept kept")[0]["metrics"] == ["own:length"]
    Samples.load("kept")
    assert "own" not in sys.modules


def test_a_plain_file_is_a_baseline_on_every_shared_metric(sh):
    sh(f"evaluate t5 lines.txt references.txt {DRAW} --metric corpus-bleu --metric exact --metric ter -o a")
    sh("score lines.txt references.txt --metric chrf --metric exact --metric corpus-bleu -o b")
    [found], (*_, a), (*_, b) = sh("compare a b"), *(records(Path(name).read_text()) for name in "ab")
    assert found["metrics"] == ["corpus-bleu", "exact"]
    assert b["exact"]["value"] == pytest.approx(2 / 6)
    for name in found["metrics"]:
        assert found[name]["difference"] == pytest.approx(a[name]["value"] - b[name]["value"])
    assert found["exact"]["stderr"] == pytest.approx(a["exact"]["stderr"])
    sh("score lines.txt references.txt --metric bleu -o c")
    assert "one has corpus-bleu, exact, ter, and the other bleu" in sh("compare a c", fails=True)
    sh("score lines.txt references.txt --extract a -o d")
    assert "the signatures extract: and extract:a" in sh("compare a d", fails=True)


def test_compare_knows_that_equal_seeds_share_noise(sh):
    Path("many").write_text("a b c\n" * 40)
    for name, options in {
        "a": "",
        "same": "--temperature 1.01",
        "other": "--temperature 1.01 --seed 1",
    }.items():
        sh(f"evaluate t5 many many {DRAW} {options} --metric chrf --no-control-variates -o {name}")
    shared, apart = (sh(f"compare a {name}")[0]["chrf"] for name in ("same", "other"))
    assert shared["stderr"] < apart["stderr"] / 3
    assert shared["sampling_interval"][0] < 0 < shared["sampling_interval"][1]


def test_a_file_scores_the_same_however_it_was_saved_and_only_if_it_is_one_run(sh):
    sh(f"sample t5 -f lines.txt {DRAW} -o drawn")
    lines, expected = Path("drawn").read_text().splitlines(), sh("score drawn references.txt")
    Path("saved").write_bytes("\r\n\r\n".join(lines[::-1]).encode("utf-16"))
    Path("references16").write_bytes(Path("references.txt").read_text().encode("utf-16"))
    assert sh("score saved references16 --encoding utf-16") == expected
    for changed, message in [
        (lines[:3] + lines[4:], "line 4 has a reference, but no outputs"),
        (lines + lines[:1], "repeats a record"),
        (
            [*lines[:-1], lines[-1].replace('"seed": 0', '"seed": 1')],
            "is of another run (seed was 0 and is now 1)",
        ),
        (["# a comment", *lines[1:]], "one record of `sample` on each line"),
        ([*lines[:-1], lines[-1][:-9]], "line 7 of saved is damaged"),
        ([*lines[:-1], lines[-1].replace('"gumbel"', '"g"')], "the record of line 7 in saved is damaged"),
    ]:
        Path("saved").write_text("\n".join(changed))
        assert message in sh("score saved references.txt", fails=True)
        with pytest.raises(InputError):
            Samples.load("saved")


def test_python_and_the_command_skip_the_same_lines(sh):
    sh(f"sample t5 -f lines.txt {DRAW} -o drawn")
    Path("joined").write_text("\n\ufeff\n \n\ufeff".join(Path("drawn").read_text().splitlines()), "utf-8")
    samples, (*scored, _) = Samples.load("joined"), sh("score joined --metric entropy")
    assert samples.line_numbers.tolist() == [each["line"] for each in scored] == [1, 2, 4, 5, 6, 7]
    assert samples.entropy().value.tolist() == pytest.approx([each["entropy"]["value"] for each in scored])


@pytest.mark.parametrize(
    "file", [TESTS / "format_1/sample.jsonl", *sorted(RECORDS.glob("sample*.jsonl"))], ids=str
)
def test_released_samples_are_scored_by_their_own_weights_and_compared(sh, file):
    sh(f"score {file} {REFERENCES} -o scores")
    drawn = [record for record in records(file.read_text()) if record["samples"]]
    references = [*filter(None, REFERENCES.read_text().splitlines())]
    for record, scored, reference in zip(
        drawn, records(Path("scores").read_text()), references, strict=False
    ):
        scores = (
            each["weight"] * sacrebleu.sentence_chrf(each["text"], [reference]).score
            for each in record["samples"]
        )
        assert scored["chrf"]["value"] == pytest.approx(sum(scores))
    for other in (TESTS / "format_1/evaluate.jsonl", *RECORDS.glob("[es][vc]*.jsonl")):
        [found] = sh(f"compare scores {other}")
        assert found["chrf"]["second"] == pytest.approx(records(other.read_text())[-1]["chrf"]["value"])
    loaded = Samples.load(file)
    assert [(row["text"], row["log_prob"], row["weight"]) for row in loaded.records()] == [
        (each["text"], each["log_prob"], pytest.approx(each["weight"]))
        for record in drawn
        for each in record["samples"]
    ]


def test_what_a_released_file_lacks_is_named(sh):
    assert "sample again" in sh(f"score {RECORDS}/sample-0.2.0.jsonl {REFERENCES} --pass-at 2", fails=True)
    assert "holds only scores" in sh(f"score {RECORDS}/evaluate-0.2.0.jsonl {REFERENCES}", fails=True)


def test_a_loaded_sample_can_be_selected_and_saved(sh):
    sh(f"sample t5 -f lines.txt {DRAW} -o drawn")
    samples = Samples.load("drawn")
    samples.select([2, 0]).save("two")
    again = Samples.load("two")
    assert again.texts() == [samples.texts()[2], samples.texts()[0]]
    assert (samples.line_numbers.tolist(), again.line_numbers.tolist()) == ([1, 2, 4, 5, 6, 7], [4, 1])
    assert torch.equal(again.counts(), samples.counts()[[2, 0]])
    assert samples.head(2).texts() == [row[:2] for row in samples.texts()]
    Path("part").write_text("".join(Path("drawn").read_text().splitlines(True)[:2]))
    with pytest.raises(InputError, match="finish the run"):
        Samples.load("part")


@pytest.mark.parametrize("metric", ["bleu", "ter", "own:length"])
def test_mbr_chooses_by_the_metric(sh, metric):
    line = "sample t5 -f lines.txt -k 5 --seed 0 --max-new-tokens 5 --epsilon-cutoff 0.02"
    utility = {
        "bleu": lambda text, other: sacrebleu.sentence_bleu(text, [other]).score,
        "ter": lambda text, other: -sacrebleu.sentence_ter(text, [other]).score,
        "own:length": lambda text, other: len(text),
    }[metric]
    for record, chosen in zip(
        sh(line), sh(f"{line} --format mbr --metric {metric}").splitlines(), strict=True
    ):
        rows = record["samples"] or [{"text": "", "weight": 1}]
        gains = {a["text"]: sum(b["weight"] * utility(a["text"], b["text"]) for b in rows) for a in rows}
        assert gains[chosen] == pytest.approx(max(gains.values()))


def test_the_epsilon_cutoff_drops_rare_tokens(sh):
    line = "sample t5 a -k 5 --max-new-tokens 1 --distinct tokens"
    [whole], [cut] = sh(line), sh(f"{line} --epsilon-cutoff 0.15")
    kept = sorted(each["tokens"] for each in whole["samples"] if each["log_prob"] > math.log(0.15))
    assert sorted(each["tokens"] for each in cut["samples"]) == kept
    assert len(kept) < 5
