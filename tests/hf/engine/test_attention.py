"""Attention on keys that are stored once equals attention on a copy of them in every row."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import eager_attention_forward

from sbs_decode.hf import compat
from sbs_decode.hf.engine.attention import (
    KeysAndValues,
    additive,
    attend_own,
    attend_shared,
    attend_shared_and_own,
    by_key_head,
    pool_mask,
    widen,
)
from sbs_decode.hf.engine.gathering import Gathered, Pattern, Table
from sbs_decode.hf.generate.groups import FullGrid, RowGroups


def ours(query, shared, own, mask, inputs, **options):
    groups, mask = RowGroups(inputs, len(shared.keys)), None if mask is None else additive(mask, query.dtype)
    if own.keys.shape[2]:
        mask = None if mask is None else by_key_head(mask, shared.keys.shape[1])
        return attend_shared_and_own(query, shared, own, mask, groups, options)
    pooled = None if mask is None else pool_mask(mask, query.shape[1], shared.keys.shape[1], groups)
    return attend_shared(query, shared, pooled, groups, options)


def copied(shared, own, inputs):
    return [torch.cat([part[inputs], rest], 2) for part, rest in zip(shared, own, strict=True)]


def plain(query, keys, values, mask, softcap=None, s_aux=None):
    keys, values = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = query @ keys.mT / query.shape[-1] ** 0.5
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    terms = (scores if mask is None else scores + additive(mask, query.dtype)).exp()
    totals = terms.sum(-1, keepdim=True) + (0 if s_aux is None else s_aux.exp()[:, None, None])
    return (terms / totals @ values).transpose(1, 2)


@given(
    inputs=st.lists(st.integers(0, 2), min_size=1, max_size=7),
    queries_per_key=st.integers(1, 3),
    own_length=st.integers(0, 3),
    mask_kind=st.sampled_from([None, "padding", "bias", "shared bias"]),
    extra=st.sampled_from([None, "softcap", "s_aux"]),
)
def test_it_equals_the_formula(inputs, queries_per_key, own_length, mask_kind, extra):
    torch.manual_seed(0)
    inputs, rows, heads, length = torch.tensor(inputs), len(inputs), 2 * queries_per_key, 5 + own_length
    shared = KeysAndValues(*(torch.randn(int(inputs.max()) + 1, 2, 5, depth) for depth in (4, 6)))
    own = KeysAndValues(*(torch.randn(rows, 2, own_length, depth) for depth in (4, 6)))
    query = torch.randn(rows, heads, 1, 4)
    mask = {
        None: None,
        "padding": torch.arange(length) >= torch.randint(4, (rows, 1, 1, 1)),
        "bias": torch.randn(rows, heads, 1, length),
        "shared bias": torch.randn(1, heads, 1, length),
    }[mask_kind]
    options = {None: {}, "softcap": {"softcap": 0.7}, "s_aux": {"s_aux": torch.randn(heads)}}[extra]
    expected = plain(query, *copied(shared, own, inputs), mask, **options)
    torch.testing.assert_close(ours(query, shared, own, mask, inputs, **options), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("own_length", [0, 9])
@pytest.mark.parametrize("spread", [1, 8])
def test_half_precision_is_as_accurate_as_torch(dtype, own_length, spread):
    torch.manual_seed(0)
    inputs = torch.tensor([0, 1, 1, 0, 1] * 3)
    shared = KeysAndValues(*torch.randn(2, 2, 3, 200, 64).to(dtype))
    own = KeysAndValues(*torch.randn(2, len(inputs), 3, own_length, 64).to(dtype))
    query = (spread * torch.randn(len(inputs), 9, 1, 64)).to(dtype)
    keys, values = copied(shared, own, inputs)
    exact = plain(query.double(), keys.double(), values.double(), None)
    stock = F.scaled_dot_product_attention(query, keys, values, enable_gqa=True).transpose(1, 2)
    assert (ours(query, shared, own, None, inputs) - exact).norm() <= 1.1 * (stock - exact).norm()


def gathered(query, keys, values, entries, mask=None, **options):
    """Attention on `entries` of a table, and the same keys and values copied into each row."""
    table, key_heads = Table(widen(keys), values), keys.shape[1]
    own = Gathered(table, Pattern(entries, table.keys, query.shape[1]))
    mask = None if mask is None else by_key_head(mask, key_heads)
    copies = [each[entries].transpose(1, 2) for each in (keys, values)]
    return attend_own(query, own, key_heads, mask, options), copies


@given(
    rows=st.integers(1, 6),
    queries_per_key=st.integers(1, 3),
    length=st.integers(1, 9),
    has_bias=st.booleans(),
    extra=st.sampled_from([None, "softcap", "s_aux"]),
)
def test_gathering_equals_the_formula_on_entries_in_any_order(rows, queries_per_key, length, has_bias, extra):
    torch.manual_seed(0)
    heads = 2 * queries_per_key
    query, keys, values = torch.randn(rows, heads, 1, 4), torch.randn(9, 2, 4), torch.randn(9, 2, 6)
    mask = torch.randn(rows, heads, 1, length) if has_bias else None
    options = {None: {}, "softcap": {"softcap": 0.7}, "s_aux": {"s_aux": torch.randn(heads)}}[extra]
    output, copies = gathered(query, keys, values, torch.randint(9, (rows, length)), mask, **options)
    torch.testing.assert_close(output, plain(query, *copies, mask, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spread", [1, 8])
def test_gathering_in_half_precision_is_more_accurate_than_eager_attention(dtype, spread):
    """Like eager attention it rounds the weights, which torch's kernel does before it normalises them."""
    torch.manual_seed(0)
    query, table = (spread * torch.randn(15, 9, 1, 64)).to(dtype), torch.randn(2, 500, 3, 64).to(dtype)
    output, copies = gathered(query, *table, torch.randint(500, (15, 200)))
    exact = plain(query.double(), *(each.double() for each in copies), None)
    stock = F.scaled_dot_product_attention(query, *copies, enable_gqa=True).transpose(1, 2)
    eager, _ = eager_attention_forward(
        SimpleNamespace(num_key_value_groups=3, training=False), query, *copies, None, 1 / 8
    )
    assert (output - exact).norm() <= min(1.4 * (stock - exact).norm(), (eager - exact).norm())


@pytest.mark.parametrize(
    ("inputs", "length", "launched"),
    [(1, 32768, 32), (1, 4096, 4), (3, 16384, 48), (1, 2048, 1), (20, 4096, 20)],
)
def test_long_keys_are_split_while_the_card_is_idle(inputs, length, launched, monkeypatch):
    def kernel(query, keys, values, mask, scale, with_totals=False):
        assert len(query) == launched
        assert keys.data_ptr() == shared.keys.data_ptr()
        scores = query @ keys.mT / 2 + mask
        return scores.softmax(-1).nan_to_num() @ values, scores.logsumexp(-1).nan_to_num(neginf=0.0)

    monkeypatch.setattr(compat, "efficient_attention", kernel)
    torch.manual_seed(0)
    shared = KeysAndValues(*torch.randn(2, inputs, length, 2, 4).transpose(2, 3))
    groups, query = FullGrid(inputs, 3, torch.device("cpu")), torch.randn(3 * inputs, 4, 1, 4)
    mask = torch.rand(len(query), 1, 1, length) < 4 / length  # most parts show a row nothing
    mask[..., 0] = True
    arguments = query, shared, pool_mask(additive(mask, query.dtype), 4, 2, groups), groups, {}
    torch.testing.assert_close(attend_shared(*arguments, multiprocessors=132), attend_shared(*arguments))
