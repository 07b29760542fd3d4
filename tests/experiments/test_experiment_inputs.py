"""Configs, and the three origins of data."""

import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import sacrebleu
from sacrebleu.dataset import PlainTextDataset

from sbs_decode.experiments import estimation
from sbs_decode.experiments.config import Data, load_config
from sbs_decode.experiments.data import Sentence, load_sentences, spread

CONFIGS = Path(__file__).parents[2] / "configs"
MINIMAL = "model: m\nout: runs\ndata: {dataset: d}\n"
PAIRS = [Sentence(1, "A cat.", "Un chat."), Sentence(2, "A dog!", "Un chien\u00a0!")]


def config_from(folder, text, **overrides):
    (folder / "config.yaml").write_text(text, encoding="utf-8")
    return load_config(folder / "config.yaml", **overrides)


def files(folder, source, reference, **settings):
    (folder / "en").write_bytes(source)
    (folder / "fr").write_bytes(reference)
    return Data(source=str(folder / "en"), reference=str(folder / "fr"), **settings)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid_and_keep_their_runs_apart(path):
    assert Path(load_config(path).out) == CONFIGS.resolve().parent / "runs" / path.stem


def test_the_smoke_config_finds_its_sentences():
    config = load_config(CONFIGS / "smoke.yaml")
    assert len(estimation.choose(load_sentences(config.data), config)) == config.estimation.sentences


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MINIMAL + "sede: 1", "unknown key sede"),
        (MINIMAL + "diversity: {temperature: [0.5]}", "unknown key diversity.temperature"),
        (MINIMAL + "seed: yes", "seed: input should be a valid integer, got True"),
        (MINIMAL + "diversity: {sizes: 5}", "diversity.sizes: input should be a valid list"),
        (MINIMAL + "diversity: {sizes: []}", "diversity.sizes: list should have at least 1 item"),
        (MINIMAL + "diversity: {sizes: [1000000]}", "diversity.sizes: input should be less than or equal"),
        (MINIMAL + "estimation: {temperatures: [0]}", "estimation.temperatures: input should be greater"),
        (MINIMAL + "estimation: {other_strategies: {greedy: [1]}}", "unknown strategy 'greedy'"),
        (MINIMAL + "estimation: {other_strategies: {stochastic_beam: [1]}}", "always runs"),
        (
            MINIMAL + "estimation: {estimators: [systematic_beam]}",
            "has systematic_beam, and this run has only",
        ),
        (MINIMAL + "diversity: {top_p: [90]}", "diversity.top_p: input should be less than 1"),
        (MINIMAL + "estimation: 3", "estimation must be a section of keys"),
        (MINIMAL + "model: n", "line 4: model is given twice"),
        (MINIMAL + "prefix: English: French", "line 4: mapping values are not allowed"),
        ("out: runs\ndata: {dataset: d}", "model is missing"),
        ("model: m\nout: runs\ndata: {source: s}", "data: give source and reference, or dataset"),
        (MINIMAL + "prefix: 2024-13-01", "month must be"),
        ("", "is not a config"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        config_from(tmp_path, text)


def test_numbers_may_be_written_in_any_usual_way_and_order(tmp_path):
    config = config_from(tmp_path, "\ufeff" + MINIMAL + "diversity: {temperatures: [1, .5, 1e-1, 0.50]}")
    assert config.diversity.temperatures == [0.1, 0.5, 1.0]


def test_overrides_replace_the_config_and_its_origin_of_data(tmp_path):
    config = config_from(
        tmp_path, MINIMAL + "prefix: p", source="s", reference="r", prefix="", out="o", model=None
    )
    assert (config.model, config.prefix, config.out) == ("m", "", "o")
    assert config.data == Data(source="s", reference="r")
    with pytest.raises(ValueError, match="give both"):
        config_from(tmp_path, MINIMAL, source="s")


def test_files_saved_on_windows_give_the_same_sentences(tmp_path):
    source, reference = b"\xef\xbb\xbfA cat.\r\nA dog!\r\n\r\n", "Un chat.\r\nUn chien\u00a0!".encode()
    assert load_sentences(files(tmp_path, source, reference)) == PAIRS


def test_accents_stored_apart_from_their_letters_are_joined(tmp_path):
    assert load_sentences(files(tmp_path, b"Tea", "The\u0301".encode()))[0].reference == "Th\u00e9"


def test_blank_lines_keep_the_numbering_and_must_be_blank_on_both_sides(tmp_path):
    assert [each.line for each in load_sentences(files(tmp_path, b"a\n\nb", b"c\n\nd"))] == [1, 3]
    with pytest.raises(ValueError, match=r"line 2 of .*en is blank, but has a reference"):
        load_sentences(files(tmp_path, b"a\n\nb", b"c\nx\nd"))


def test_a_data_set_in_the_layout_of_wmt_is_read_without_its_training_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "wmt"
    (folder / "fr-en").mkdir(parents=True)
    splits = ", ".join(f"{{split: {split}, path: fr-en/{split}-*}}" for split in ("train", "test"))
    (folder / "README.md").write_text(
        f"---\nconfigs:\n- {{config_name: fr-en, data_files: [{splits}]}}\n---\n"
    )
    table = pyarrow.table({"translation": [{"en": each.source, "fr": each.reference} for each in PAIRS]})
    pyarrow.parquet.write_table(table, folder / "fr-en/test-00000-of-00001.parquet")
    pyarrow.parquet.write_table(table.slice(0, 1), folder / "fr-en/train-00000-of-00002.parquet")
    (folder / "fr-en/train-00001-of-00002.parquet").write_text("reading this would be an error")

    assert load_sentences(Data(dataset=str(folder))) == PAIRS
    assert load_sentences(Data(dataset=str(folder), languages="fr-en"))[0].source == "Un chat."
    with pytest.raises(ValueError, match="has no en-de pair: it has fr-en"):
        load_sentences(Data(dataset=str(folder), languages="en-de"))


def test_a_test_set_of_sacrebleu(tmp_path, monkeypatch):
    monkeypatch.setattr("sacrebleu.dataset.base.SACREBLEU_DIR", str(tmp_path))
    monkeypatch.setattr("sacrebleu.utils.SACREBLEU_DIR", str(tmp_path / "new"))
    test_set = PlainTextDataset("pets", data=[], langpairs={"en-fr": ["en", "fr"]})
    monkeypatch.setitem(sacrebleu.DATASETS, "pets", test_set)
    (tmp_path / "pets/raw").mkdir(parents=True)
    files(tmp_path / "pets/raw", b"A cat.\nA dog!\n", "Un chat.\nUn chien\u00a0!\n".encode())

    assert [each.source for each in load_sentences(Data(test_set="pets"))] == ["A cat.", "A dog!"]
    assert load_sentences(Data(test_set="pets"))[0].reference == "Un chat."
    with pytest.raises(ValueError, match="has no en-de pair"):
        load_sentences(Data(test_set="pets", languages="en-de"))
    with pytest.raises(ValueError, match="sacrebleu has no test set 'cats'"):
        load_sentences(Data(test_set="cats"))


def test_sentences_are_spread_over_the_whole_set():
    assert spread(range(100), 4) == [12, 37, 62, 87]
    assert spread(range(3), 10) == spread(range(3), None) == [0, 1, 2]


def test_estimation_takes_sentences_of_the_wanted_length(tmp_path):
    sentences = [Sentence(line, "word " * line, "mot") for line in range(1, 30)]
    assert [each.line for each in estimation.choose(sentences, config_from(tmp_path, MINIMAL))] == [
        14,
        15,
        16,
    ]
    with pytest.raises(ValueError, match="2 of the 15 sentences have 14 to 16 words"):
        estimation.choose(sentences[:15], config_from(tmp_path, MINIMAL))


def test_estimation_takes_the_lines_that_are_named(tmp_path):
    assert estimation.choose(PAIRS, config_from(tmp_path, MINIMAL + "estimation: {lines: [2]}")) == PAIRS[1:]
    with pytest.raises(ValueError, match="no sentence on line 3"):
        estimation.choose(PAIRS, config_from(tmp_path, MINIMAL + "estimation: {lines: [2, 3]}"))
