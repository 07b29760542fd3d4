"""A user's strings as tokenizers and metrics need them."""

import re
import unicodedata

from sbs_decode.errors import InputTypeError

_SURROGATE = re.compile("[\ud800-\udfff]")


def is_valid_text(text: str) -> bool:
    """Tokenizers reject lone surrogates, which come from undecodable bytes or from half of a JSON escape."""
    return not _SURROGATE.search(text)


def composed(text: str) -> str:
    """The text in NFC. Metrics compare code points, so an accent apart from its letter would never match."""
    if not isinstance(text, str):
        raise InputTypeError(f"texts and references must be strings, got {text!r}")
    return unicodedata.normalize("NFC", text)
