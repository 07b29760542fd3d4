import torch
from hypothesis import given
from hypothesis import strategies as st

from sbs_decode.search.vocabulary import NextTokens


@given(
    vocab_size=st.integers(1, 200),
    temperature=st.sampled_from([0.001, 0.05, 1.0, 30.0]),
    masked=st.floats(0, 1),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
)
def test_the_two_levels_multiply_to_the_softmax(vocab_size, temperature, masked, dtype):
    torch.manual_seed(vocab_size)
    logits = (5 * torch.randn(3, vocab_size)).to(dtype)
    logits[:, :-1].masked_fill_(torch.rand(3, vocab_size - 1) < masked, -torch.inf)
    original = logits.clone()
    expected = (logits.double() / temperature).log_softmax(-1)

    rows = torch.arange(3)
    next_tokens = NextTokens(logits, rows, temperature)
    blocks = next_tokens.block_log_probs(rows)
    _, within = next_tokens.within(rows[:, None], torch.arange(blocks.shape[1]).expand_as(blocks))
    log_probs = blocks[..., None] + within

    def assert_close(actual, wanted):
        torch.testing.assert_close(actual, wanted, atol=1e-5, rtol=1e-9)

    assert_close(log_probs.flatten(1)[:, :vocab_size], expected)
    assert_close(next_tokens.peak_log_probs(rows), log_probs.amax(-1))
    assert_close(next_tokens.predictions().entropies, torch.special.entr(expected.exp()).sum(-1))
    assert log_probs.logsumexp((1, 2)).abs().max() < 1e-12
    assert torch.equal(logits, original)


def test_undefined_rows_are_flagged():
    logits = torch.zeros(4, 7)
    logits[1, 6], logits[2, 3], logits[3] = torch.nan, torch.inf, -torch.inf
    assert NextTokens(logits, torch.arange(4)).predictions().largest_logits.isfinite().tolist() == [
        True,
        False,
        False,
        False,
    ]
