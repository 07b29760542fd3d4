"""The bytes that each token adds to a text, in the form that llguidance matches a grammar on."""

import re
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from sbs_decode.errors import UnsupportedError
from sbs_decode.extras import import_extra

_LONG_TOKEN = 32  # bytes
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_HIGH_BYTE = re.compile("[\x80-\xff]")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}

_known: weakref.WeakKeyDictionary[Any, dict[tuple[int, bool], "Vocabulary"]] = weakref.WeakKeyDictionary()


class Vocabulary:
    def __init__(self, spellings: list[bytes]) -> None:
        llguidance = import_extra("llguidance")
        self.spellings, self.byte_by_byte = spellings, _Tokens(spellings)
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self.byte_by_byte))
        self._tokens = {spelling: token for token, spelling in enumerate(spellings)}

    def guess(self, text: bytes) -> Iterator[int]:
        """The tokens in which a model probably writes a text: each time the longest that fits."""
        while end := next(
            (n for n in range(min(len(text), _LONG_TOKEN), 0, -1) if text[:n] in self._tokens), 0
        ):
            yield self._tokens[text[:end]]
            text = text[end:]


class _Tokens:
    """A tokenizer as llguidance expects one: the real tokens, one for each byte, and an end token."""

    def __init__(self, spellings: list[bytes]) -> None:
        self.tokens = [*spellings, *(bytes([byte]) for byte in range(256)), b"\xff<end>"]
        self.eos_token_id, self.bos_token_id, self._first_byte = len(self.tokens) - 1, None, len(spellings)

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


@cache
def byte_vocabulary() -> Any:
    """Token i is byte i."""
    return Vocabulary([]).compiled


def vocabulary_of(tokenizer: Any, is_first: bool = False) -> Vocabulary:
    """The tokens as they read within a text, or at its start, where many tokenizers drop a space."""
    known, key = _known.setdefault(tokenizer, {}), (len(tokenizer), is_first)
    if key not in known:
        known[key] = Vocabulary([*_spellings(tokenizer, is_first)])
    return known[key]


def _spellings(tokenizer: Any, is_first: bool) -> Iterator[bytes]:
    """Each token is decoded between two plain ones, which works for any kind of tokenizer."""

    def decode(*tokens: int) -> str:
        return tokenizer.decode([*tokens], clean_up_tokenization_spaces=False)

    pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
    plain = next(
        (
            token
            for token in sorted(pieces)
            if decode(token).isalnum() and not _BYTE_TOKEN.fullmatch(pieces[token])
        ),
        None,
    )
    if plain is None:
        raise UnsupportedError(
            f"{type(tokenizer).__name__} has no token for a letter, so it cannot spell a grammar"
        )
    before, start = ([], 0) if is_first else ([plain], len(decode(plain)))
    tail = len(decode(plain, plain)) - len(decode(plain))
    for token in range(max(pieces) + 1):
        text = decode(*before, token, plain)[start:-tail] if token in pieces else ""
        if not text and _HIGH_BYTE.fullmatch(pieces.get(token, "")):  # ByT5 drops what it cannot decode
            yield pieces[token].encode("latin-1")
        else:
            yield _partial_bytes(pieces[token]) if "\ufffd" in text else text.encode()


def _partial_bytes(piece: str) -> bytes:
    """The bytes of a token that holds part of a character, which no decoded text can show."""
    if match := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(match[1])
    if _BYTE_OF_LETTER.keys() >= set(piece):
        return bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
    return piece.replace("▁", " ").encode()
