"""Both commands on a tiny model: resuming, refusing, redrawing and sharding."""

import errno
import json
import os
import re

import pytest
import torch
from launching import accelerate_launch
from tiny_runs import SOURCES, WORDS, Project, rounded, save_model
from transformers import AutoModelForCausalLM

from sbs_decode.experiments.store import Store
from sbs_decode.experiments.translator import Translator

EXPERIMENTS = ["diversity", "estimation"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / r"=t5 [$\tiny$]")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    """Both experiments, run into one folder. Tests only read it."""
    project = Project(tmp_path_factory.mktemp("finished"), model)
    assert [project.run(name) for name in EXPERIMENTS] == [0, 0]
    return project


@pytest.fixture
def project(tmp_path, model, finished, monkeypatch):
    """A copy of the finished project. Its runs draw no figures, which take most of the time."""
    copy = Project(tmp_path, model)
    copy.out.mkdir()
    for name, content in finished.files().items():
        (copy.out / name).write_bytes(content)
    for name in EXPERIMENTS:
        monkeypatch.setattr(f"sbs_decode.experiments.{name}.save_figure", lambda draw, stem: [])
    return copy


def test_both_experiments_write_into_the_folder_itself(finished):
    files = finished.files()
    figures = ["diversity", "estimation-bleu", "estimation-entropy", "estimation-error"]
    assert all(files[f"{name}.png"].startswith(b"\x89PNG") for name in figures)
    assert all(files[f"{name}.pdf"].startswith(b"%PDF") for name in figures)
    assert len(finished.table("diversity")) == 2 * (3 * 2 + 1)
    assert [result["source"] for result in finished.results("diversity")] == SOURCES
    assert files["diversity.caption"].startswith(b"Means over 7 sentences.")
    record = json.loads(files["diversity.run.json"])
    assert record["format_version"] == 1
    assert record["identity"]["model_revision"].startswith("sha256:")
    assert record["config"]["seed"] == 0
    assert {"torch", "transformers", "sacrebleu"} <= record["environments"][0]["versions"].keys()


def test_each_sentence_has_its_own_length_limit(finished):
    results = finished.results("diversity")
    for result in results:
        assert result["length_limit"] == 2 * (len(result["source"].split()) + 1) + 10
        assert max(max(search["lengths"]) for search in result["searches"]) <= result["length_limit"]
    assert any(float(row["truncated"]) > 0 for row in finished.table("diversity"))


@pytest.mark.parametrize(("name", "kept"), [("diversity", 0.01), ("diversity", 0.6), ("estimation", 0.5)])
def test_a_run_cut_off_at_any_byte_resumes_to_the_same_files(project, finished, name, kept):
    raw = project.out / f"{name}.jsonl"
    os.truncate(raw, int(kept * raw.stat().st_size))
    (project.out / f"{name}.csv").unlink()
    assert project.run(name) == 0
    for file in (f"{name}.jsonl", f"{name}.csv"):
        assert project.files()[file] == finished.files()[file]


def test_an_interrupted_run_decodes_only_what_is_left(project, finished, monkeypatch):
    search, calls = Translator.search, []

    def interrupted(*args, **kwargs):
        calls.append(args)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return search(*args, **kwargs)

    monkeypatch.setattr(Translator, "search", interrupted)
    (project.out / "diversity.jsonl").unlink()
    assert [project.run("diversity") for _ in range(3)] == [130, 0, 0]
    assert len(calls) == 4  # three batches, one of them twice
    assert project.files()["diversity.jsonl"] == finished.files()["diversity.jsonl"]


def test_results_do_not_depend_on_the_batch_size(project, finished):
    (project.out / "diversity.jsonl").unlink()
    project.configure(diversity={"batch_size": 1})
    assert project.run("diversity") == 0
    assert project.results("diversity") == rounded(finished.results("diversity"))


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(project, finished):
    (project.out / "diversity.jsonl").unlink()
    done = accelerate_launch("diversity", project.config)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("diversity.png") == 1
    assert json.loads(project.files()["diversity.run.json"])["environments"][0]["processes"] == 2
    assert project.results("diversity") == rounded(finished.results("diversity"))


def test_running_out_of_memory_halves_the_batch(project, finished, monkeypatch):
    search = Translator.search

    def only_one_fits(translator, batch, *args, **kwargs):
        if len(batch) > 1:
            raise torch.OutOfMemoryError
        return search(translator, batch, *args, **kwargs)

    monkeypatch.setattr(Translator, "search", only_one_fits)
    (project.out / "diversity.jsonl").unlink()
    assert project.run("diversity") == 0
    assert project.results("diversity") == rounded(finished.results("diversity"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"settings": {"min_new_tokens": 1}}, "settings was None"),
        ({"prefix": "red "}, "prefix was '' and is now 'red '"),
        ({"diversity": {"penalties": [0.6]}}, "penalties was [0.5] and is now [0.6]"),
        ({"data": {"reference": "source.txt"}}, "sentences_digest was"),
    ],
)
def test_another_config_leaves_a_run_untouched(project, finished, capsys, changes, cause):
    project.configure(**changes)
    assert project.run("diversity") == 1
    assert cause in capsys.readouterr().err
    assert project.files() == finished.files()


@pytest.mark.parametrize("name", ["diversity.csv", "diversity.png", "diversity.run.json", "diversity.jsonl"])
def test_a_file_that_no_run_wrote_is_not_overwritten(project, capsys, name):
    (folder := project.folder / "other").mkdir()
    (folder / name).write_text(notes := '{"format_version": 1, "notes": "mine"}')
    assert (project.run("diversity", "--out", folder), (folder / name).read_text()) == (1, notes)
    assert name in capsys.readouterr().err


def test_generation_settings_are_recorded_and_can_be_set(project, finished):
    project.configure(out="long", settings={"min_new_tokens": 5})
    assert project.run("diversity") == 0
    project.out = project.folder / "long"
    assert json.loads(project.files()["diversity.run.json"])["settings"]["min_new_tokens"] == 5
    shortest = [
        min(min(search["lengths"]) for result in each.results("diversity") for search in result["searches"])
        for each in (finished, project)
    ]
    assert shortest == [1, 6]


def test_top_p_and_epsilon_sampling_join_the_tables_and_change_no_other_method(project, finished):
    project.configure(out="cuts", diversity={"top_p": [0.01, 0.9], "epsilon": [0.99]})
    assert project.run("diversity") == 0
    project.out = project.folder / "cuts"
    rows = {(row["method"], row["cutoff"]): row for row in project.table("diversity") if row["k"] == "4"}
    for greedy in (rows["top_p", "0.01"], rows["epsilon", "0.99"]):
        assert greedy["min_bleu"] == greedy["max_bleu"]
        assert float(greedy["diversity"]) < float(rows["top_p", "0.9"]["diversity"])
    assert [row for row in project.table("diversity") if row["cutoff"] == "0"] == finished.table("diversity")


def test_a_chat_model_gets_each_sentence_through_its_template(project, capsys):
    project.configure(out="chat", chat=True, prefix="red ")
    assert project.run("diversity") == 1
    assert "`chat` needs a model with a chat template" in capsys.readouterr().err

    template = "dog {{ messages[0].content }}{% if add_generation_prompt %} blue{% endif %}"
    folder = save_model(project.folder / "model", chat_template=template)
    assert [project.run(name, "--model", folder) for name in EXPERIMENTS] == [0, 0]
    project.out, model = project.folder / "chat", AutoModelForCausalLM.from_pretrained(folder)
    for result in project.results("diversity"):
        greedy = result["searches"][-1]  # the first group of Diverse Beam Search
        prompt = torch.tensor([[*map(WORDS.index, f"dog red {result['source']} blue".split())]])
        ids = model.generate(prompt, max_new_tokens=result["length_limit"], do_sample=False)
        log_probs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert greedy["log_probs"][0] == pytest.approx(
            log_probs[prompt.shape[1] - 1 :].sum().item(), abs=1e-3
        )


def test_choosing_other_estimators_only_redraws(project, finished, monkeypatch):
    figures = []
    monkeypatch.setattr(
        "sbs_decode.experiments.estimation.save_figure", lambda draw, _: figures.append(draw()) or []
    )
    project.configure(estimation={"estimators": ["systematic_beam", "default"]})
    assert project.run("estimation") == 0
    assert project.files() == finished.files()
    labels = [figure.axes[0].get_legend_handles_labels()[1] for figure in figures]
    assert labels == [["Systematic beam", "Stochastic beam, our default"]] * 3


def test_other_weights_leave_a_run_untouched(project, finished, capsys):
    assert project.run("estimation", "--model", save_model(project.folder / "retrained", seed=1)) == 1
    assert "model_revision was" in capsys.readouterr().err
    assert project.files() == finished.files()


def test_a_second_run_cannot_write_at_the_same_time(project, capsys):
    with Store(project.out, "diversity").locked():
        assert project.run("diversity") == 1
    assert "another run is writing" in capsys.readouterr().err


def test_a_full_disk_names_the_file(project, monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (project.out / "diversity.jsonl").unlink()
    monkeypatch.setattr(os, "fsync", fail)
    assert project.run("diversity") == 1
    assert re.search(r"out/diversity\.\S+: No space left on device", capsys.readouterr().err)


def test_chinese_references_need_their_language_before_anything_is_decoded(project, capsys):
    (project.folder / "reference.txt").write_text("红色的猫 cat\n" * len(SOURCES), encoding="utf-8")
    new = ["--out", project.folder / "new"]
    assert project.run("diversity", *new) == 1
    assert "line 1 is in a script" in capsys.readouterr().err
    assert not new[1].exists()
    assert project.run("diversity", *new, "--source-lang", "en", "--target-lang", "zh-CN") == 0


def test_redrawing_needs_neither_model_nor_data(project, finished, monkeypatch):
    monkeypatch.undo()
    for name in ("source.txt", "out/diversity.png", "out/diversity.pdf", "out/diversity.csv"):
        (project.folder / name).unlink()
    assert project.run("diversity", "--redraw", "--model", project.folder / "gone") == 0
    assert project.files() == finished.files()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: lines[:-1], "holds 6 of 7 results"),
        (lambda lines: [*lines, lines[2]], "repeats the result on line 3"),
        (lambda lines: [b"{oops\n", *lines], "line 1 of"),
        (lambda lines: [b'{"format_version": 2}\n'], "has format version 2"),
    ],
)
def test_results_that_cannot_be_drawn_are_named(project, capsys, damage, cause):
    raw = project.out / "diversity.jsonl"
    raw.write_bytes(b"".join(damage(raw.read_bytes().splitlines(keepends=True))))
    assert project.run("diversity", "--redraw") == 1
    assert cause in capsys.readouterr().err
