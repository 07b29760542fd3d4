"""Folders with tiny multilingual models and their real tokenizer classes."""

import io
import json
import string

import sentencepiece
import torch
import transformers

LETTERS = ["▁", *string.ascii_lowercase, *"<>/_"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
# For each kind, its tags for German and French.
TAGS = {
    "nllb": ("deu_Latn", "fra_Latn"),
    "m2m100": ("__de__", "__fr__"),
    "mbart50": ("de_DE", "fr_XX"),
    "mbart25": ("de_DE", "fr_XX"),
}


def save_translator(kind, folder):
    folder.mkdir()
    tokenizer = _tokenizer(kind, folder)
    tokenizer.save_pretrained(folder)
    family = {"nllb": "m2m_100", "m2m100": "m2m_100", "marian": "marian"}.get(kind, "mbart")
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "d_model": 16, "max_position_embeddings": 64}
    tokens = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    size = max(len(tokenizer), *getattr(tokenizer, "id_to_lang_token", [0])) + 1
    config = transformers.AutoConfig.for_model(
        family, vocab_size=size, init_std=0.3, forced_eos_token_id=None, **sizes | tokens
    )
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    return str(folder)


def _tokenizer(kind, folder):
    vocab = {piece: token for token, piece in enumerate(SPECIAL + LETTERS)}
    if kind == "nllb":
        return transformers.NllbTokenizer(vocab=vocab, merges=[])
    if kind.startswith("mbart"):
        family = transformers.MBart50Tokenizer if kind == "mbart50" else transformers.MBartTokenizer
        pieces = SPECIAL[1:] if kind == "mbart50" else SPECIAL
        return family(vocab=[(piece, 0.0) for piece in pieces] + [(piece, -2.0) for piece in LETTERS])
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LETTERS[1:]), model_writer=pieces, model_type="char", minloglevel=2
    )
    model_file, vocab_file = folder / "pieces.model", folder / "vocab.json"
    model_file.write_bytes(pieces.getvalue())
    if kind == "marian":
        vocab_file.write_text(json.dumps(vocab | {">>fra<<": len(vocab), ">>spa<<": len(vocab) + 1}))
        return transformers.MarianTokenizer(str(model_file), str(model_file), str(vocab_file))
    vocab_file.write_text(json.dumps(vocab))
    return transformers.M2M100Tokenizer(str(vocab_file), str(model_file))
