import json
from pathlib import Path

import pytest
import sacrebleu
from tiny_commands import ids, tiny_tokenizer
from toy_samples import expectation
from toys import EOS, model_distribution, tiny_t5

from sbs_decode.cli import main

FILES = {"source": "a b c\n\nb\nc c a\n", "first": "a b\n\nb a\nc\n", "second": "b\n\n\na a\n"}
SENTENCES = {1: ("a b c", ["a b", "b"]), 3: ("b", ["b a"]), 4: ("c c a", ["c", "a a"])}


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_t5().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def evaluate(saved_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)

    def evaluate(arguments):
        capsys.readouterr()
        status = main(["evaluate", saved_model, "--seed=0", "--max-new-tokens=2", *arguments.split()])
        return status, *capsys.readouterr()

    return evaluate


def records(result):
    status, out, err = result
    assert (status, err) == (0, "")
    return [json.loads(line) for line in out.splitlines()]


def enumerated(source, references):
    distribution, tokenizer = model_distribution(tiny_t5(), ids(source), 2, temperature=1.5), tiny_tokenizer()

    def expected(metric):
        return expectation(
            lambda tokens: metric(tokenizer.decode(tokens, skip_special_tokens=True), references).score,
            distribution,
        )

    return {
        "bleu": expected(sacrebleu.sentence_bleu),
        "chrf": expected(sacrebleu.sentence_chrf),
        "entropy": -expectation(distribution.get, distribution),
        "truncated": expectation(lambda tokens: tokens[-1] != EOS, distribution),
    }


@pytest.fixture(scope="module")
def truths():
    """For each sentence, then for their mean."""
    rows = [enumerated(*pair) for pair in SENTENCES.values()]
    return [*rows, {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}]


def test_the_whole_support_gives_exact_figures(evaluate, truths):
    found = records(evaluate("source first second -k 30 --temperature 1.5 --batch-size 1"))
    assert [record.get("line") for record in found] == [*SENTENCES, None]
    for record, truth in zip(found, truths, strict=True):
        assert record["format_version"] == 1
        assert record["truncated_mass"] == pytest.approx(truth["truncated"], abs=1e-5)
        for name in ("bleu", "chrf", "entropy"):
            figures = [record[name]["value"], *record[name]["interval"], *record[name]["bounds"]]
            assert figures == pytest.approx([truth[name]] * 5, abs=1e-3)
    assert found[-1]["sentences"] == 3
    assert found[-1]["signatures"]["bleu"].startswith("nrefs:var|case:mixed|eff:yes|tok:13a")


@pytest.mark.parametrize("k", [1, 8])
def test_intervals_hold_the_truth_whatever_the_batch(evaluate, truths, k):
    command = f"source first second -k {k} --temperature 1.5 --batch-size "
    for together, alone, truth in zip(*(records(evaluate(command + n)) for n in "31"), truths, strict=True):
        for name in ("bleu", "chrf", "entropy"):
            assert together[name]["value"] == pytest.approx(alone[name]["value"], abs=1e-3)
            low, high = together[name]["interval"]
            assert low < truth[name] < (high or float("inf"))
            assert (together[name]["stderr"] is None) == (k == 1)


def test_control_variates_are_the_default_and_lower_the_error(evaluate):
    Path("many").write_text("a b c\n" * 60)
    Path("same").write_text("a b a a\n" * 60)
    ours, plain = (
        records(evaluate(f"many same -k 8 --max-new-tokens 6 {flag}"))[-1]
        for flag in ("", "--no-control-variates")
    )
    assert (ours["settings"]["control_variates"], plain["settings"]["control_variates"]) == (True, False)
    assert ours["entropy"] == plain["entropy"]
    assert ours["bleu"]["stderr"] < 0.9 * plain["bleu"]["stderr"]
    assert ours["chrf"]["value"] != plain["chrf"]["value"]  # on an untrained model it gains nothing


def test_the_table_shows_the_same_figures(evaluate):
    mean = records(evaluate("source first -k 4 --tokenize char"))[-1]["bleu"]
    _, out, _ = evaluate("source first -k 4 --tokenize char --format table")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    figures = mean["value"], *mean["bootstrap_interval"], *mean["interval"]
    assert rows[:2] == [
        "mean over inputs sampling noise",
        "BLEU {:.2f} [{:.2f}, {:.2f}] [{:.2f}, {:.2f}]".format(*figures),
    ]
    assert "95% intervals, 3 lines, k=4, temperature 1, seed 0" in rows
    assert "\nBLEU: nrefs:1|case:mixed|eff:yes|tok:char" in out
    assert [row.split()[0] for row in rows[-4:]] == ["line", "1", "3", "4"]


def test_single_lines_of_a_long_file_are_shown_on_request(evaluate):
    Path("many").write_text("a\n" * 21)
    short, long = (evaluate(f"many many -k 2 --format table {flag}")[1] for flag in ("", "--lines"))
    assert long.startswith(short)
    assert len(long.splitlines()) == len(short.splitlines()) + 23


@pytest.mark.download
def test_the_outputs_that_are_scored_end_at_a_stop_string(tmp_path, capsys):
    (tmp_path / "source").write_text("translate English to French: The house is small, but it is warm.")
    (tmp_path / "reference").write_text("La maison est petite,")
    files = [str(tmp_path / name) for name in ("source", "reference")]
    assert main(["evaluate", "google-t5/t5-small", *files, "--stop", ",", "--top-k", "1"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["bleu"]["value"] == pytest.approx(100)


def test_the_tokenizer_follows_the_target_language(evaluate):
    Path("chinese").write_text("a\n\n这是一只猫a\n那是狗\n", encoding="utf-8")
    status, out, err = evaluate("source chinese")
    assert (status, out) == (1, "")
    assert "the reference on line 3 is in a script" in err
    assert "--target-lang" in err
    _, second, _, mean = records(evaluate("source chinese -k 30 --target-lang zho_Hans"))
    assert "tok:zh" in mean["signatures"]["bleu"]
    assert second["bleu"]["value"] > 0  # 13a would not find the a


def test_all_of_sacrebleus_tokenizers_are_offered(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    with pytest.raises(SystemExit):
        main(["evaluate", "--help"])
    assert set(capsys.readouterr().out.replace(",", "").split()) >= set(sacrebleu.BLEU.TOKENIZERS)


def test_a_reference_scores_the_same_however_it_was_saved(evaluate):
    Path("clean").write_bytes("a \xe9 b\n\nb \xe0\nc\n".encode())
    Path("saved").write_bytes("\ufeffa e\u0301 b \r\n\r\nb a\u0300\r\nc\r\n\r\n".encode())
    assert records(evaluate("source saved -k 5")) == records(evaluate("source clean -k 5"))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("a\nb\n", "the line counts differ: source has 4 and other has 2"),
        ("a\n\n\nb\n", "line 3 of source has no reference"),
        ("a\na\na\na\n", "line 2 of source is blank, but has a reference"),
    ],
)
def test_misaligned_files_are_refused(evaluate, reference, message):
    Path("other").write_text(reference)
    status, out, err = evaluate("source other")
    assert (status, out) == (1, "")
    assert message in err
