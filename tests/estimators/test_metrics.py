import unicodedata
from importlib.util import find_spec

import pytest
import sacrebleu
import torch
from toy_samples import Words, expectation, text, toy_samples, values_of
from toys import markov_distribution, random_logits

from sbs_decode import expected_score
from sbs_decode.errors import InputTypeError, MissingExtraError
from sbs_decode.estimators.metrics import UnsplitTextError, bleu_tokenizer, sentence_scores

LOGITS = random_logits(4)
DISTRIBUTION = markov_distribution(LOGITS, 3)
CHINESE = "这座桥将在五月开放。"
UNSPLIT = [
    CHINESE,
    "橋は五月に開通します。",
    "다리는 5월에 개통됩니다.",
    "สะพานจะเปิดในเดือนพฤษภาคม",
    "新的 iPhone 很贵",
]


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
@pytest.mark.parametrize("references", [["the cat sat down"], ["the cat sat", "a cat sat down the cat"]])
def test_expected_scores_match_enumeration(metric, references):
    def score(tokens):
        return getattr(sacrebleu, f"sentence_{metric}")(text(tokens), references).score

    samples = toy_samples(LOGITS, 3, k=len(DISTRIBUTION) + 1)
    result = expected_score(samples, samples.texts(Words()), [references], metric)
    assert result.value.item() == pytest.approx(expectation(score, DISTRIBUTION))
    assert result.mean().signature.startswith(f"nrefs:{len(references)}|case:mixed|eff:yes")

    samples = toy_samples(LOGITS, 3, k=4, repeats=5)
    samples.settings["repeats"] = 5
    result = expected_score(samples, samples.texts(Words()), [references], metric)
    expected = samples.estimate(values_of(score, samples).clamp(max=100), bounds=(0, 100))
    torch.testing.assert_close(result.interval, expected.interval)
    some = samples.select([0, 3])
    again = expected_score(some, some.texts(Words()), [references] * 2, metric)
    torch.testing.assert_close(again.value, result.value[[0, 3]])


def test_scores_take_options_and_varying_numbers_of_references():
    scores = sentence_scores([["A b"], ["c d"]], ["a b", ["x", "c d"]], lowercase=True)
    assert scores.values.tolist() == [[100], [100]]
    assert scores.signature.startswith("nrefs:var|case:lc")


@pytest.mark.parametrize(
    ("references", "metric", "message"),
    [
        (["a", "b"], "bleu", "references for 2 inputs, and there are 1"),
        ([[]], "bleu", "input 0 has no reference"),
        (["a"], "wer", "unknown metric 'wer'"),
    ],
)
def test_bad_references_and_metrics_are_named(references, metric, message):
    with pytest.raises(ValueError, match=message):
        sentence_scores([["a"]], references, metric)


@pytest.mark.parametrize("padding", [None, "", " "])
def test_padding_is_no_reference(padding):
    references = [["a b c d e f", padding], ["c d", "c e"]]
    scores = sentence_scores([["a b"], ["c d"]], references)
    assert scores.values[0, 0] == pytest.approx(sacrebleu.sentence_bleu("a b", ["a b c d e f"]).score)
    assert scores.signature.startswith("nrefs:var")
    assert sentence_scores([["a b"]], references[:1]).signature.startswith("nrefs:1")


def test_missing_references_are_named():
    for references in (["a", None], ["a", [None, None]]):
        with pytest.raises(ValueError, match="input 1 has no reference"):
            sentence_scores([["a"], ["b"]], references)
    with pytest.raises(InputTypeError, match="must be strings, got nan"):
        sentence_scores([["a"]], [["a", float("nan")]])


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_accents_match_however_they_are_stored(metric):
    forms = [unicodedata.normalize(form, "L'été a été très chaud.") for form in ("NFC", "NFD")]
    assert sentence_scores([forms, forms], forms, metric).values.flatten().tolist() == pytest.approx(
        [100] * 4
    )


@pytest.mark.parametrize("language", ["zh", "zh-TW", "zh_CN", "zho_Hans", "yue_Hant", "__zh__", "Chinese"])
def test_the_tokenizer_follows_the_language(language):
    output = "这座桥将于五月开放。"
    scores = sentence_scores([[output]], [CHINESE], trg_lang=language)
    assert scores.values.item() == pytest.approx(
        sacrebleu.sentence_bleu(output, [CHINESE], tokenize="zh").score
    )
    assert scores.values.item() > 50
    assert "tok:zh" in scores.signature


@pytest.mark.parametrize("reference", UNSPLIT)
def test_text_that_13a_cannot_split_needs_a_language_or_a_tokenizer(reference):
    with pytest.raises(UnsplitTextError, match=r"input 1 .* trg_lang"):
        sentence_scores([["a"], ["b"]], ["A bridge.", reference])
    with pytest.raises(UnsplitTextError):
        bleu_tokenizer([reference], trg_lang="fr")
    assert bleu_tokenizer([reference], tokenize="13a") == "13a"
    assert bleu_tokenizer(["Un pont.", reference], trg_lang="fr") == "13a"
    assert sentence_scores([[reference]], [reference], "chrf").values.item() == pytest.approx(100)


def test_other_text_keeps_the_default_tokenizer():
    spaced = ["Beijing (北京) is a large city.", "Мост откроется в мае.", "पुल मई में खुलेगा।", "2024", ""]
    assert bleu_tokenizer(spaced) == bleu_tokenizer(spaced, "fra_Latn") == "13a"
    assert bleu_tokenizer(UNSPLIT[3:4], "tha_Thai") == "char"
    with pytest.raises(ValueError, match="unknown tokenizer 'moses'"):
        bleu_tokenizer(spaced, tokenize="moses")


def test_japanese_gets_mecab_or_the_name_of_the_package():
    if find_spec("MeCab"):
        assert bleu_tokenizer(UNSPLIT[1:2], "jpn_Jpan") == "ja-mecab"
    else:
        with pytest.raises(MissingExtraError, match=r"ja-mecab .* pip install sacrebleu\[ja\]"):
            bleu_tokenizer(UNSPLIT[1:2], "jpn_Jpan")


def test_expected_score_passes_the_language_on():
    samples = toy_samples(LOGITS, 3, k=2)
    for metric in ("bleu", "chrf"):
        score = expected_score(samples, [[CHINESE] * 2], [CHINESE], metric, trg_lang="zh")
        assert score.value.item() == pytest.approx(100)
