from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import tiny_llama, tiny_t5
from transformers import AutoTokenizer, LlamaTokenizer

import sbs_decode
from sbs_decode.text.decoding import TextDecoder

PIECES = ["<unk>", "</s>", "<s>", "▁", "a", "b", ".", "▁a", "▁b"]


def llama_tokenizer(pieces=PIECES):
    vocab = {piece: token for token, piece in enumerate(pieces)}
    return LlamaTokenizer(
        vocab=vocab, merges=[("▁", "a"), ("▁", "b")], pad_token="<unk>", padding_side="left"
    )


@cache
def tokenizer_of(kind):
    if kind == "byte fallback":
        return llama_tokenizer(PIECES + [f"<0x{byte:02X}>" for byte in range(256)])
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def texts_by_token(model, tokenizer, prompts, **settings):
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    samples = sbs_decode.sample(model, **inputs, k=len(tokenizer), max_new_tokens=1, **settings)
    return [
        dict(zip(tokenizer.convert_ids_to_tokens(tokens[:, 0].tolist()), texts, strict=True))
        for tokens, texts in zip(samples.tokens, samples.texts(tokenizer), strict=True)
    ]


def test_a_continuation_keeps_its_leading_space():
    tokenizer = llama_tokenizer()
    after_text, after_bos = texts_by_token(tiny_llama(len(PIECES)), tokenizer, ["a b", "<s>"])
    assert (after_text["▁b"], after_text["b"], after_text["</s>"]) == (" b", "b", "")
    assert after_bos["▁b"] == "b"


def test_an_encoder_decoder_starts_without_a_space():
    [texts] = texts_by_token(tiny_t5(len(PIECES)), llama_tokenizer(), ["a b"])
    assert texts["▁b"] == "b"


def test_only_the_tokens_that_frame_a_sequence_are_dropped():
    tokenizer = llama_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<item1>", "<item2>", "<end>"]})
    ends = tokenizer.convert_tokens_to_ids(["<end>", "."])
    [texts] = texts_by_token(tiny_llama(len(tokenizer)), tokenizer, ["a"], eos_token_id=ends)
    assert {token for token, text in texts.items() if not text} == {"<unk>", "<s>", "</s>", "<end>"}
    assert [texts[token] for token in ("<item1>", "<item2>", ".")] == ["<item1>", "<item2>", "."]


@pytest.mark.parametrize("kind", ["byte fallback", "byte level"])
@given(st.text("ab .\né語😀", min_size=1), st.data())
@pytest.mark.download
def test_the_prompt_and_the_continuation_spell_the_sequence(kind, text, data):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode(text, add_special_tokens=False)
    cuts = [cut for cut in range(len(ids) + 1) if "\ufffd" not in tokenizer.decode(ids[:cut])]
    cut = data.draw(st.sampled_from(cuts))
    added = TextDecoder(tokenizer)(ids[:cut], [*ids[cut:], tokenizer.eos_token_id])
    assert tokenizer.decode(ids[:cut]) + added == tokenizer.decode(ids)


@pytest.mark.download
def test_a_character_that_the_prompt_began_belongs_to_the_continuation():
    tokenizer = tokenizer_of("byte fallback")
    ids = tokenizer.encode("aé", add_special_tokens=False)
    assert TextDecoder(tokenizer)(ids[:-1], ids[-1:]) == "é"


@pytest.mark.download
def test_whispers_tags_are_dropped():
    tokenizer = AutoTokenizer.from_pretrained("openai/whisper-tiny")
    ids = tokenizer.encode("<|fr|><|transcribe|> Oui.")
    assert TextDecoder(tokenizer)(ids[:1], ids[1:]) == " Oui."


@pytest.mark.download
def test_the_unknown_token_is_dropped_as_transformers_drops_it():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    ids = tokenizer.encode("le sapin de Noël")
    assert (
        TextDecoder(tokenizer)([0], ids)
        == tokenizer.decode(ids, skip_special_tokens=True)
        == "le sapin de Nol"
    )
