"""Models small enough to enumerate, and the plain computations that the library is checked against."""

import math
from collections import Counter

import torch
import transformers

from sbs_decode import SequenceModel

EOS = 1
SIGNIFICANCE = 1e-3


def markov_model(logits, max_length, batch_size=1, temperature=1.0):
    """A chain with `logits[i]` after token i, and the last row, `logits[V]`, at the start."""

    def step(prefixes):
        last = prefixes.tokens[:, -1] if prefixes.tokens.shape[1] else torch.full_like(prefixes.inputs, -1)
        return logits[last]

    return SequenceModel(
        step, lambda prefixes: prefixes.tokens[:, -1] == EOS, max_length, batch_size, temperature
    )


def random_logits(vocab_size, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return scale * torch.randn(vocab_size + 1, vocab_size, generator=generator, dtype=torch.float64)


def enumerate_sequences(next_log_probs, max_length, prefix=(), log_prob=0.0):
    """{tokens: log p} for all sequences, given a function from a prefix to its next log-probabilities."""
    if len(prefix) == max_length or prefix[-1:] == (EOS,):
        return {prefix: log_prob}
    distribution = {}
    for token, step in enumerate(next_log_probs(prefix).tolist()):
        if step > -math.inf:
            distribution |= enumerate_sequences(next_log_probs, max_length, (*prefix, token), log_prob + step)
    return distribution


def markov_distribution(logits, max_length, temperature=1.0):
    table = (logits.double() / temperature).log_softmax(-1)
    return enumerate_sequences(lambda prefix: table[prefix[-1] if prefix else -1], max_length)


def tiny_llama(vocab_size=5, seed=0, **overrides):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.25}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": EOS, "bos_token_id": 2}
    config = transformers.LlamaConfig(vocab_size=vocab_size, **sizes | heads | tokens | overrides)
    return transformers.LlamaForCausalLM(config).eval()


def tiny_t5(vocab_size=5, seed=0, **overrides):
    torch.manual_seed(seed)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": EOS, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=vocab_size, **sizes | tokens | overrides)
    return transformers.T5ForConditionalGeneration(config).eval()


def padded_batch(model, prompts):
    """Lists of token ids as `generate` inputs, padded with 0 on the side that the model needs."""
    side = "right" if model.config.is_encoder_decoder else "left"

    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(model.device)

    rows = [torch.tensor(prompt) for prompt in prompts]
    return {"input_ids": pad(rows), "attention_mask": pad([torch.ones_like(row) for row in rows])}


@torch.no_grad()
def plain_logits(model, prompt, tokens):
    """The logits before each of `tokens` and after the last, from one cache-free pass with no padding."""

    def row(ids):
        return torch.tensor([ids], device=model.device)

    if model.config.is_encoder_decoder:
        decoder_ids = row([model.generation_config.decoder_start_token_id, *tokens])
        return model(input_ids=row(prompt), decoder_input_ids=decoder_ids, use_cache=False).logits[0].double()
    return model(input_ids=row([*prompt, *tokens]), use_cache=False).logits[0, len(prompt) - 1 :].double()


def model_distribution(model, prompt, max_length, temperature=1.0):
    return enumerate_sequences(
        lambda prefix: (plain_logits(model, prompt, prefix)[-1] / temperature).log_softmax(-1), max_length
    )


def drawn(samples):
    """For each search, its valid sequences as tuples of tokens."""
    rows = zip(samples.tokens.tolist(), samples.lengths.tolist(), strict=True)
    return [[tuple(ids[:n]) for ids, n in zip(*row, strict=True) if n] for row in rows]


def assert_rescores(model, prompts, samples, temperature=1.0, tolerance=1e-4):
    """`log_probs` equal a cache-free, teacher-forced pass over each sequence alone."""
    for prompt, sequences, log_probs in zip(prompts, drawn(samples), samples.log_probs.tolist(), strict=True):
        assert len(set(sequences)) == len(sequences) > 0
        for tokens, log_prob in zip(sequences, log_probs, strict=False):
            steps = (plain_logits(model, prompt, tokens[:-1]) / temperature).log_softmax(-1)
            expected = steps[range(len(tokens)), list(tokens)].sum().item()
            assert abs(log_prob - expected) < tolerance, f"{tokens}: {log_prob} against {expected}"


def ordered_pair_distribution(distribution):
    """The probability of each first and second draw without replacement."""
    p = {sequence: math.exp(log_prob) for sequence, log_prob in distribution.items()}
    return {(a, b): p[a] * p[b] / (1 - p[a]) for a in p for b in p if a != b}


def assert_follows(outcomes, probabilities):
    """A chi-square test. Outcomes expected fewer than five times share one cell."""
    from scipy.stats import chisquare  # the CUDA tests run without it

    counts = Counter(outcomes)
    assert counts.keys() <= probabilities.keys()
    common = [outcome for outcome, p in probabilities.items() if p * len(outcomes) >= 5]
    observed = [counts[outcome] for outcome in common]
    expected = [probabilities[outcome] * len(outcomes) for outcome in common]
    if len(common) < len(probabilities):
        observed.append(len(outcomes) - sum(observed))
        expected.append(len(outcomes) - sum(expected))
    assert chisquare(observed, expected, sum_check=False).pvalue > SIGNIFICANCE
