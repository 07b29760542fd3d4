import re
import runpy
from pathlib import Path

import pytest


def run_example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_reinforce_raises_the_reward(capsys):
    run_example("reinforce")
    first, *_, last = map(float, re.findall(r"reward (\S+)", capsys.readouterr().out))
    assert first < 0.15
    assert last > 0.4


@pytest.mark.download
def test_minimum_bayes_risk_chooses_a_translation():
    train, soup = run_example("minimum_bayes_risk")["decisions"]
    assert "dernier train" in train.text
    assert "sel" in soup.text


@pytest.mark.download
def test_weighted_voting_finds_the_answer():
    names = run_example("weighted_voting")
    [groups] = names["samples"].group(names["answers"])
    assert next(iter(groups)) == "7"
    assert len(groups) < len(names["answers"])
    assert sum(groups.values()) == pytest.approx(1)


@pytest.mark.download
def test_distinct_answers_merge_replies():
    names = run_example("distinct_answers")
    assert len(set(names["answers"])) == 3 < names["samples"].draws.valid.sum()
    assert names["samples"].vote(names["answers"]) == ["7"]


@pytest.mark.download
def test_drawing_goes_on_until_the_checker_passes():
    names = run_example("until_it_passes")
    for index, texts in enumerate(names["solutions"]):
        assert [names["passes"](index, text) for text in set(texts)] == [True, True]
    assert not any(names["passes"](0, text) for text in ("12", "2 * 5", "len('a') * 12", "3 *"))
