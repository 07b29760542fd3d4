"""From generated tokens to the text that they add to a prompt."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from sbs_decode.search.checks import as_python
from sbs_decode.text.languages import language_tags

_DROPPED = [f"{role}_token_id" for role in ("bos", "eos", "pad", "unk", "decoder_start", "forced_bos")]
_MAX_CONTEXT = 8  # tokens: twice the bytes of the longest character


class TextDecoder:
    """Decodes continuations so that the prompt's text plus a continuation's is the whole sequence's.

    It drops BOS, EOS, padding, language tags and the unknown token. Other special tokens, such as item
    ids, are text. `settings` are generation settings, which may name more EOS tokens.
    """

    def __init__(self, tokenizer: Any, settings: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        # All of Whisper's special tokens are tags. An object with only `decode` has to drop its own.
        self._drops_all = hasattr(tokenizer, "get_decoder_prompt_ids") or not hasattr(
            tokenizer, "eos_token_id"
        )
        self._dropped = set() if self._drops_all else _dropped_tokens(tokenizer, settings or {})

    def __call__(self, prompt: Sequence[int], continuation: Sequence[int]) -> str:
        return self.after(prompt)(tuple(continuation))

    def after(self, prompt: Sequence[int]) -> Callable[[tuple[int, ...]], str]:
        """The function from a continuation of this prompt to its text. It remembers its results."""
        context, start = self._context(prompt)

        @cache
        def text(continuation: tuple[int, ...]) -> str:
            whole = self._decode(context + self._kept(continuation))
            shared = len(start)
            while not whole.startswith(start[:shared]):  # as when the continuation completes a character
                shared -= 1
            return whole[shared:]

        return text

    def _context(self, prompt: Sequence[int]) -> tuple[list[int], str]:
        """The shortest end of the prompt that spells whole characters, with its text.

        Tokenizers drop a space only at the very start, so the rest of the prompt makes no difference.
        """
        kept = self._kept(prompt)
        for count in range(1, min(len(kept), _MAX_CONTEXT)):
            if (text := self._decode(kept[-count:])) and "\ufffd" not in text:
                return kept[-count:], text
        return kept, self._decode(kept)

    def _kept(self, tokens: Sequence[int]) -> list[int]:
        # Some image-to-text models mark the places of an image with negative ids.
        return [token for token in tokens if token >= 0 and token not in self._dropped]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._drops_all) if tokens else ""


def _dropped_tokens(tokenizer: Any, settings: Mapping[str, Any]) -> set[int]:
    named: set[Any] = set()
    for name in _DROPPED:
        value: Any
        for value in (getattr(tokenizer, name, None), settings.get(name)):
            value = as_python(value)
            named.update(value if isinstance(value, Sequence) else [value])

    def is_special(token: int) -> bool:
        """An ordinary token that ends a sequence, such as a full stop, is part of its text."""
        kept, skipped = (tokenizer.decode([token], skip_special_tokens=skip) for skip in (False, True))
        return kept != skipped

    special = {token for token in named if token is not None and token >= 0 and is_special(token)}
    return special | set(language_tags(tokenizer).values())
