import json
import pprint

import datasets
import pandas as pd
import pytest
from sample_kinds import KINDS, Letters, every_kind
from toys import drawn


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", "Samples(inputs=4, k=3, longest=4, truncated="),
        ("fillers", "Samples(inputs=4, k=3, fillers=4, longest=1, "),
        ("distinct", "Samples(inputs=4, repeats=2, k=3, draws="),
    ],
)
def test_a_sample_prints_as_one_line(name, expected):
    samples = KINDS[name].draw()
    assert repr(samples) == str(samples) == pprint.pformat(samples)
    assert repr(samples).startswith(expected)
    assert len(repr(samples)) < 150


@every_kind
def test_records_make_a_table_with_one_line_per_row(kind):
    samples = kind.draw()
    records = samples.records(Letters())
    assert json.loads(json.dumps(records, allow_nan=False)) == records
    assert datasets.Dataset.from_list(records).to_list() == records
    searches = pd.DataFrame(records).groupby(["input", "repeat"])
    assert [*searches.groups] == [(i, j) for i in range(4) for j in range(kind.repeats)]
    assert [[*map(tuple, rows.tokens)] for _, rows in searches] == drawn(samples)
    assert searches.weight.sum().tolist() == pytest.approx([1] * len(samples.valid))
    texts, weights = samples.texts(Letters()), samples.weights()
    for record in records:
        search, row = record["input"] * kind.repeats + record["repeat"], record["row"]
        assert (record["text"], record["weight"]) == (texts[search][row], weights[search, row])
        assert record["log_prob"] == pytest.approx(sum(record["token_log_probs"]))


def test_the_columns_are_those_that_the_sample_has():
    columns = {"input", "repeat", "row", "weight", "length", "truncated", "log_prob", "tokens"}
    columns.add("token_log_probs")
    assert KINDS["systematic_beam"].draw().records()[0].keys() == columns
    assert KINDS["accepted"].draw().draws.records()[0].keys() == columns | {"gumbel", "key_rank"}
    assert KINDS["plain"].draw().select([]).records(Letters()) == []
