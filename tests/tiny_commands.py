"""The words, lines and tokenizer of the tiny models that the commands are tested on."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

WORDS = ["<pad>", "</s>", "a", "b", "c"]
LINES = ["a b c a b", "b", "", "c c a", "a", "b a b a b a", "c b"]


def tiny_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="c"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="</s>",
        model_max_length=32,
        chat_template="{% for each in messages %}b {{ each.content }} {% endfor %}"
        "{% if add_generation_prompt %}c{% endif %}",
    )


def letter_tokenizer():
    letters = Tokenizer(models.BPE({letter: index for index, letter in enumerate("_.abcdef")}, []))
    letters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=letters)


def draws(records):
    return [[tuple(each["tokens"]) for each in record["samples"]] for record in records]


def ids(text):
    return [WORDS.index(word) for word in text.split()]
