import math
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tiny_models import observe
from toys import tiny_llama

import sbs_decode

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import floors
from benchmark_tables import Result, report
from measuring import Cost


def test_trie_nodes_are_the_prefixes_that_were_run():
    assert floors.trie_nodes([[[1, 2, 0], [1, 3, 0], [0]], [[1, 0]]]) == 3 + 1


def test_rows_are_counted_as_the_model_saw_them():
    model, seen = tiny_llama(3), []
    observe(model.lm_head, lambda _, __, logits: seen.append(len(logits)))
    with floors.counting_rows() as rows:
        sbs_decode.sample(model, torch.tensor([[2], [2]]), k=4, seed=0, max_new_tokens=3, eos_token_id=None)
    assert rows == seen[1:] == [6, 8]


@pytest.mark.parametrize(
    ("operation", "share"),
    [
        (lambda x: F.linear(x, x[0, 0]), "products"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "attention"),
        (lambda x: x @ x, "attention"),
    ],
)
def test_the_profile_gives_an_operation_to_one_share(operation, share):
    profile = floors.profiled(lambda: operation(torch.ones(2, 2, 8, 8)))._asdict()
    assert [name for name in ("products", "attention") if profile[name] > 0] == [share]
    assert min(profile.values()) >= 0


def test_the_report_gives_ratios_of_total_time_and_leaves_out_what_did_not_run(capsys):
    costs = {"optimized": [Cost(1, 10), Cost(3, 30)], "Peer int8": [Cost(3, 5), Cost(3, 5)]}
    costs["Slower peer"] = [Cost(1, math.nan), Cost(6, math.nan)]
    report({("batch", "bfloat16"): Result(costs, ["Slower peer", "Peer int8"], rows=12, nodes=10)})
    text = capsys.readouterr().out
    assert "| batch | bfloat16 | Peer int8 | 1.50x (1.00-3.00) |" in text
    assert "| batch | bfloat16 | 30 | 5 |" in text
    assert "| batch | bfloat16 | 1.20 |" in text
    assert "stock" not in text
