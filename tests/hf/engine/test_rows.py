import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from sbs_decode.hf.engine.rows import RowGroups, SharedRows


@given(
    inputs=st.lists(st.integers(0, 2), min_size=1, max_size=7),
    queries_per_key=st.integers(1, 3),
    own_length=st.integers(0, 3),
    mask_kind=st.sampled_from([None, "padding", "bias", "shared bias"]),
)
def test_attention_equals_that_on_the_built_tensors(inputs, queries_per_key, own_length, mask_kind):
    torch.manual_seed(0)
    rows, heads, length = len(inputs), 2 * queries_per_key, 5 + own_length
    groups = RowGroups(torch.tensor(inputs), batch_size=max(inputs) + 1)
    key, value = (
        SharedRows(
            torch.randn(groups.batch_size, 2, 5, depth),
            groups,
            torch.randn(rows, 2, own_length, depth) if own_length else None,
        )
        for depth in (4, 6)
    )
    query = torch.randn(rows, heads, 1, 4)
    mask = {
        None: None,
        "padding": torch.arange(length) >= torch.randint(4, (rows, 1, 1, 1)),
        "bias": torch.randn(rows, heads, 1, length),
        "shared bias": torch.randn(1, heads, 1, length),
    }[mask_kind]
    expected = F.scaled_dot_product_attention(query, key.build(), value.build(), mask, enable_gqa=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(SharedRows, "build")
        actual = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, enable_gqa=True)
    torch.testing.assert_close(actual, expected)


def test_other_operations_see_the_real_tensor():
    shared, own, inputs = torch.randn(2, 1, 3, 4), torch.randn(3, 1, 2, 4), torch.tensor([1, 0, 1])
    rows, real = SharedRows(shared, RowGroups(inputs, 2), own), torch.cat([shared[inputs], own], 2)
    assert rows.shape == real.shape
    assert torch.equal(rows.transpose(1, 2) * 2, real.transpose(1, 2) * 2)
    assert torch.equal(torch.cat([rows, real]), torch.cat([real, real]))
