"""References as the model would write them: their tokens, and where in the text each token ends."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

NO_TOKEN, EOS_END, PADDING_END = -1, -1, -2
_CONTEXT = 4  # tokens: the bytes of the longest character


class ReferenceTokens(NamedTuple):
    """Each input's references in a row, with an EOS after each. Both fields are `[B, M]`."""

    tokens: Tensor
    """`NO_TOKEN` for padding, and for text that the vocabulary lacks."""
    ends: Tensor
    """How many characters of its reference a token reaches, leaving out spaces, or one of two marks."""

    @classmethod
    def of(cls, groups: Sequence[Sequence[str]], tokenizer: Any) -> "ReferenceTokens":
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        eos = NO_TOKEN if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        rows = [
            torch.tensor([pair for text in group for pair in (*_pieces(text, tokenizer), (eos, EOS_END))])
            for group in groups
        ]
        tokens, ends = zip(*(row.unbind(1) for row in rows), strict=True)
        return cls(pad_sequence([*tokens], True, NO_TOKEN), pad_sequence([*ends], True, PADDING_END))


def _pieces(text: str, tokenizer: Any) -> list[tuple[int, int]]:
    # Marian has a vocabulary for each side. A multilingual tokenizer has one, and may not know the target.
    side = "text" if hasattr(tokenizer, "tgt_lang") else "text_target"
    tokens = tokenizer(**{side: text}, add_special_tokens=False, verbose=False)["input_ids"]

    def spelled(start: int, stop: int) -> str:
        return "".join(tokenizer.decode(tokens[max(0, start) : stop]).replace("\ufffd", "").split())

    pieces = [
        spelled(stop - _CONTEXT, stop)[len(spelled(stop - _CONTEXT, stop - 1)) :]
        for stop in range(1, len(tokens) + 1)
    ]
    ends = realigned([*accumulate(map(len, pieces))], "".join(pieces), "".join(text.split()))
    if ends:  # the tokenizer may have dropped the last characters
        ends[-1] = len("".join(text.split()))
    known = (NO_TOKEN if token == tokenizer.unk_token_id else token for token in tokens)
    return [*zip(known, ends, strict=True)]


def realigned(offsets: list[int], text: str, original: str) -> list[int]:
    """Offsets into a text that a tokenizer may have changed, as offsets into the original."""
    if text == original:
        return offsets
    blocks = SequenceMatcher(None, text, original, autojunk=False).get_matching_blocks()
    anchors = {0: 0} | {start + step: to + step for start, to, size in blocks for step in (0, size)}
    return np.interp(offsets, [*anchors], [*anchors.values()]).round().astype(int).tolist()
