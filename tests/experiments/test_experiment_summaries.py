"""The numbers in the tables, against sums that can be followed by eye and against enumeration."""

import math

import numpy as np
import pytest
import sacrebleu
import torch
from tiny_runs import WORDS, Project, save_model
from toys import model_distribution
from transformers import AutoModelForSeq2SeqLM

from sbs_decode.experiments.decoders import Decoder
from sbs_decode.experiments.diversity.measures import measure, ngram_diversity
from sbs_decode.experiments.diversity.summary import Bootstrap
from sbs_decode.experiments.estimation.summary import mean_errors, summarize
from sbs_decode.experiments.reporting import where
from sbs_decode.experiments.translator import Translator


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["a b c d", "e f g h"], 1),
        (["a b c d"] * 5, 1 / 5),
        (["a b c d", "a b c e"], (5 / 8 + 4 / 6 + 3 / 4 + 2 / 2) / 4),
        (["a a", "a"], (1 / 3 + 1 / 1) / 2),
        (["", ""], 0),
    ],
)
def test_diversity_is_the_mean_share_of_distinct_ngrams(texts, expected):
    assert ngram_diversity([text.split() for text in texts]) == pytest.approx(expected)


# The literal results below are in format version 1, which every release must go on reading.


def test_diversity_results_give_each_k_its_own_translations():
    texts = ["Le chat dort.", "Le chat noir dort.", "Un chien mange."]
    common = {"k": 3, "temperature": 0.5, "penalty": 0.0, "log_probs": [-1.0, -2.0, -3.0]}
    result = {"line": 1, "reference": "Le chat dort.", "length_limit": 9, "texts": texts}
    result["searches"] = [
        common | {"method": "sampling", "outputs": [1, 1, 2], "lengths": [5, 5, 9]},
        common | {"method": "beam", "outputs": [0, 1, 2], "lengths": [4, 5, 9]},
    ]
    measures = measure([result], [2, 3], "13a")
    _, good, poor = (sacrebleu.sentence_bleu(text, [result["reference"]]).score for text in texts)
    assert [point[:2] for point in measures] == [(2, "sampling"), (3, "beam"), (3, "sampling")]
    two_draws, beam, _ = (each[0] for each in measures.values())
    assert two_draws == pytest.approx([0.5, good, good, good, 0])
    assert beam[1:] == pytest.approx([poor, (100 + good + poor) / 3, 100, 1 / 3])


def test_estimation_results_give_the_textbook_estimates():
    def result(method, outputs, **fields):
        log_probs = [math.log([0.75, 0.25][output]) for output in outputs]
        case = {"line": 1, "reference": "oui", "length_limit": 9, "temperature": 1.0, "texts": ["oui", "non"]}
        rows = {"outputs": outputs, "log_probs": log_probs, "lengths": [2] * len(outputs)}
        return case | {"method": method, "k": 3} | rows | fields

    everything = {"gumbels": [0.5, -1.0], "threshold": None, "log_unsampled_mass": None}
    results = [
        *[result("reference", [0, 1], **everything)] * 2,
        result("stochastic_beam", [0, 1], **everything),
        result("sampling", [0, 0, 0]),
        result("sampling", [1, 0, 1]),
        result("beam", [0]),
        result("systematic_beam", [0, 1], log_weights=[math.log(0.9), math.log(0.3)]),
    ]
    rows = {
        (row["estimator"], row["k"]): row for row in where(summarize(results, [1, 3], "13a"), quantity="bleu")
    }
    expected = {
        ("beam", 3): 75,
        ("beam_normalized", 3): 100,
        ("importance", 1): 75 / -math.expm1(-0.75 * math.e),
        ("monte_carlo", 1): 50,
        ("monte_carlo", 3): 200 / 3,
        ("normalized", 1): 100,
        ("systematic_beam", 3): 90,
        ("systematic_beam_normalized", 3): 75,
        ("unordered_set", 1): 100,
    } | {(name, 3): 75 for name in ("importance", "normalized", "unordered_set")}
    assert {key: row["mean"] for key, row in rows.items()} == pytest.approx(expected)
    errors = ("reference", "bias", "variance", "squared_error", "squared_error_over_normalized")
    assert [rows["monte_carlo", 1][name] for name in errors] == pytest.approx([75, -25, 5000, 3125, 5])
    assert rows["monte_carlo", 3]["squared_error_over_normalized"] is None  # which is exact here


def test_errors_are_averaged_over_the_sentences_alone():
    case = {"quantity": "bleu", "temperature": 1.0, "estimator": "beam"}
    summary = [
        case | {"line": line, "k": k, "squared_error": line * k, "reference_stderr": line}
        for line in (1, 3)
        for k in (1, 5)
    ]
    assert mean_errors(summary) == [
        case | {"k": k, "squared_error": 2 * k, "reference_variance": 5} for k in (1, 5)
    ]


def test_comparisons_follow_the_curve_and_pair_the_sentences():
    difficulty = np.random.default_rng(1).normal(0, 10, 400)

    def sentences(diversity, bleu):
        return np.array([[diversity, *[bleu + each] * 3, 0] for each in difficulty])

    bootstrap = Bootstrap(
        {
            Decoder(5, "stochastic_beam", 0.1, 0): sentences(0.2, 40),
            Decoder(5, "stochastic_beam", 0.5, 0): sentences(0.6, 20),
            Decoder(5, "sampling", 0.5, 0): sentences(0.1, 30),
            Decoder(5, "diverse_beam", 1, 0.3): sentences(0.3, 33),
        }
    )
    row = bootstrap.summary()[0]
    assert row["mean_bleu"] == pytest.approx(40 + difficulty.mean())
    assert row["mean_bleu_high"] - row["mean_bleu_low"] == pytest.approx(
        3.92 * difficulty.std() / 20, rel=0.1
    )

    comparisons = bootstrap.comparisons()
    (gain,) = where(comparisons, method="diverse_beam", measure="max_bleu")
    assert [gain[f"difference{end}"] for end in ("", "_low", "_high")] == pytest.approx([2, 2, 2])
    # Sampling's diversity lies outside the curve, where no BLEU can be read off.
    (only,) = where(comparisons, method="sampling")
    assert (only["measure"], only["difference"]) == ("diversity", pytest.approx(0.5))


def test_the_estimation_table_agrees_with_enumeration(tmp_path, monkeypatch):
    monkeypatch.setattr(Translator, "length_limit", lambda self, prompt: 3)
    monkeypatch.setattr("sbs_decode.experiments.estimation.decoding._SEQUENCES_PER_BLOCK", 800)
    monkeypatch.setattr("sbs_decode.experiments.estimation.save_figure", lambda draw, stem: [])
    project = Project(tmp_path, save_model(tmp_path / "model"))
    repetitions = {"repetitions": 400, "reference_size": 30, "reference_repetitions": 30}
    project.configure(estimation=repetitions)
    assert project.run("estimation") == 0

    results = where(project.results("estimation"), method="stochastic_beam")
    assert len({result["threshold"] for result in results}) == 400  # no two blocks share their noise

    case = results[0]
    prompt = [*map(WORDS.index, case["source"].split()), 1]
    distribution = model_distribution(
        AutoModelForSeq2SeqLM.from_pretrained(project.model), prompt, 3, temperature=0.5
    )
    texts = [" ".join(WORDS[token] for token in tokens if token > 2) for tokens in distribution]
    log_probs = torch.tensor(list(distribution.values()))
    bleu = torch.tensor([sacrebleu.sentence_bleu(text, [case["reference"]]).score for text in texts])
    truths = {"bleu": float(log_probs.exp() @ bleu), "entropy": float(log_probs.exp() @ -log_probs)}

    rows = where(project.table("estimation"), k="4")
    corrected, plain = (
        where(rows, quantity="bleu", estimator=each) for each in ("control_variate", "unordered_set")
    )
    assert float(corrected[0]["variance"]) < float(plain[0]["variance"])
    assert not where(rows, quantity="entropy", estimator="control_variate")
    for quantity, truth in truths.items():
        others = ["control_variate"] if quantity == "bleu" else []
        for estimator in ("monte_carlo", "importance", "unordered_set", "systematic_beam", *others):
            (row,) = where(rows, quantity=quantity, estimator=estimator)
            assert abs(float(row["mean"]) - truth) < 3.5 * math.sqrt(float(row["variance"]) / 400)
            assert abs(float(row["reference"]) - truth) < 3.5 * float(row["reference_stderr"])
