import json

import pytest
import torch
from tiny_translators import TAGS, save_translator
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB

from sbs_decode.cli import main
from sbs_decode.errors import InputError
from sbs_decode.jobs.model import TextModel
from sbs_decode.text.languages import find_code


@pytest.fixture(scope="module", params=TAGS)
def translator(request, tmp_path_factory):
    """The kind of model, and its folder."""
    return request.param, save_translator(request.param, tmp_path_factory.mktemp("models") / "model")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([*map(str, arguments)])
        out, err = capsys.readouterr()
        return status, out, err

    return run


@torch.no_grad()
def german_to_french_log_prob(kind, folder, text, tokens):
    """From one plain pass, with the tags where each model's documentation puts them."""
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    german, french = tokenizer.convert_tokens_to_ids(list(TAGS[kind]))
    words = tokenizer.encode(text, add_special_tokens=False)
    if kind == "mbart25":
        source, start = [*words, 2, german], [french]
    else:
        assert tokens[0] == french
        source, start, tokens = [german, *words, 2], [2, french], tokens[1:]
    logits = model(torch.tensor([source]), decoder_input_ids=torch.tensor([start + tokens])).logits
    return logits[0, len(start) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].sum().item()


def test_the_command_tags_both_sides(run, translator):
    languages = ["--source-lang", "de", "--target-lang", "fr"]
    record = json.loads(run("sample", translator[1], "ab c", *languages, "--max-new-tokens", 4, "-k", 5)[1])
    settings = record["settings"]
    assert [settings["source_lang"], settings["target_lang"]] == [
        tag.strip("_") for tag in TAGS[translator[0]]
    ]
    assert len(record["samples"]) == 5
    for each in record["samples"]:
        expected = german_to_french_log_prob(*translator, "ab c", each["tokens"])
        assert each["log_prob"] == pytest.approx(expected, abs=1e-4)
        assert not any(code in each["text"] for code in ("_Latn", "__", "_XX", "</s>"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "give --source-lang and --target-lang, with a code such as"),
        (["--target-lang", "fr"], "give --source-lang,"),
        (["--source-lang", "de", "--target-lang", "Klingon"], "has no language 'Klingon': choose from"),
    ],
)
def test_missing_languages_are_an_error(run, translator, options, cause):
    status, out, err = run("sample", translator[1], "ab", *options)
    assert (status, out) == (1, "")
    assert cause in err


def test_the_experiments_take_languages_only_where_they_are_stated(run, translator, tmp_path, monkeypatch):
    monkeypatch.setattr("sbs_decode.experiments.diversity.save_figure", lambda draw, stem: [])
    (tmp_path / "text").write_text("ab c")
    settings = {"model": translator[1], "out": "out", "data": {"source": "text", "reference": "text"}}
    settings["diversity"] = {"sizes": [1], "temperatures": [1.0], "penalties": [0.5]}
    (config := tmp_path / "config.yaml").write_text(json.dumps(settings))
    assert "many languages" in run("diversity", config)[2]

    settings["data"]["languages"] = "de-fr"
    config.write_text(json.dumps(settings))
    assert run("diversity", config)[0] == 0
    greedy = json.loads((tmp_path / "out/diversity.jsonl").read_text())["searches"][0]
    model = TextModel.load(translator[1], "cpu", source_lang="de", target_lang="fr")
    tokens = model.sample(model.encode(["ab c"]), 1, 0, greedy["lengths"][0], top_k=1).tokens[0, 0].tolist()
    assert greedy["log_probs"] == [
        pytest.approx(german_to_french_log_prob(*translator, "ab c", tokens), abs=1e-3)
    ]
    assert "languages was 'de-fr' and is now 'de-es'" in run("diversity", config, "--target-lang", "es")[2]


def test_a_checkpoint_tuned_for_one_pair_needs_no_languages(tmp_path):
    folder = save_translator("nllb", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder, src_lang="deu_Latn")
    tokenizer.save_pretrained(folder)
    french = tokenizer.convert_tokens_to_ids("fra_Latn")
    GenerationConfig.from_pretrained(folder, forced_bos_token_id=french).save_pretrained(folder)
    assert TextModel.load(folder).languages == ("deu_Latn", "fra_Latn")
    assert TextModel.load(folder, target_lang="es").languages == ("deu_Latn", "spa_Latn")


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_gets_its_target_in_the_text(tmp_path):
    folder = save_translator("marian", tmp_path / "model")
    plain, spanish = TextModel.load(folder), TextModel.load(folder, target_lang="es")
    assert spanish.encode(["ab"]) == plain.encode([">>spa<< ab"]) == plain.encode(["ab"], ">>spa<< ")
    assert plain.tokenizer.convert_ids_to_tokens(spanish.encode(["ab"])[0].ids[0]) == ">>spa<<"
    with pytest.raises(InputError, match="line 1: this model translates into many languages"):
        plain.encode(["ab"])


def test_a_tag_or_eos_in_a_line_stays_text(translator):
    kind, folder = translator
    model = TextModel.load(folder, "cpu", source_lang="de", target_lang="fr")
    [empty], [prompt] = model.encode(["a"]), model.encode([f"a </s> {TAGS[kind][1]}"])
    special = set(model.tokenizer.all_special_ids) - {model.tokenizer.unk_token_id}
    assert [token for token in prompt.ids if token in special] == [
        token for token in empty.ids if token in special
    ]
    assert "a </s> " in model.tokenizer.decode(prompt.ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("wanted", "codes", "found"),
    [
        ("fr", NLLB, "fra_Latn"),
        ("ar", NLLB, "arb_Arab"),
        ("ko", NLLB, "kor_Hang"),
        ("zh", NLLB, "zho_Hans"),
        ("zh-TW", NLLB, "zho_Hant"),
        ("fra_Latn", MBART, "fr_XX"),
        ("zho_Hans", ["zh", "zu"], "zh"),
    ],
)
def test_a_language_is_found_in_any_usual_spelling(wanted, codes, found):
    assert find_code(wanted, codes) == found


@pytest.mark.parametrize(("wanted", "choices"), [("fa", "pes_Arab, prs_Arab"), ("sr-Latn", "srp_Cyrl")])
def test_an_unclear_language_is_not_guessed(wanted, choices):
    with pytest.raises(InputError, match=f"choose from {choices}$"):
        find_code(wanted, NLLB)
