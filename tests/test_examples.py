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
