"""`sample` on texts and chat messages."""

import pytest
import torch
from tiny_commands import ids, tiny_tokenizer
from tokenizers.processors import TemplateProcessing
from toys import drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import extend, rescore, sample

CHAT = [{"role": "user", "content": "a a"}]
SETTINGS = {"k": 4, "seed": 0, "max_new_tokens": 3}


@pytest.mark.parametrize("make_model", [tiny_llama, tiny_t5])
def test_texts_and_messages_draw_what_their_tokens_do_alone(make_model):
    model, tokenizer, inputs = make_model(), tiny_tokenizer(), ["b", CHAT, "a b a b a b"]
    samples = sample(model, inputs, tokenizer=tokenizer, **SETTINGS)
    for index, text in enumerate(["b", "b a a c", "a b a b a b"]):
        alone = sample(model, **padded_batch(model, [ids(text)]), **SETTINGS)
        assert drawn(samples)[index] == drawn(alone)[0]
        assert torch.allclose(samples.log_probs[index], alone.log_probs[0], atol=1e-4)
    assert torch.allclose(rescore(model, samples, inputs, tokenizer=tokenizer), samples.log_probs, atol=1e-4)
    assert drawn(extend(model, samples, inputs, n=1, tokenizer=tokenizer).head(4)) == drawn(samples)


def test_a_prompt_has_one_bos():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("b $A", special_tokens=[("b", 3)])
    for prompt, expected in [("a", "b a"), (CHAT, "b a a c"), ("b a a c", "b a a c")]:
        assert sample(tiny_llama(), prompt, tokenizer=tokenizer, **SETTINGS).prompts.tolist() == [
            ids(expected)
        ]


def test_only_a_chat_ends_with_the_turn_and_the_caller_may_choose():
    model, tokenizer = tiny_llama(eos_token_id=0), tiny_tokenizer()

    def ends(prompt, **settings):
        rows = drawn(sample(model, [prompt], tokenizer=tokenizer, k=200, max_new_tokens=3, **settings))[0]
        return {row[-1] for row in rows if len(row) < 3}

    assert (ends(CHAT), ends("a"), ends(CHAT, eos_token_id=2)) == ({0, 1}, {0}, {2})
