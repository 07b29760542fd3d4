"""Tokenize a prompt in which some parts are plain text, even where they spell a special token like </s>.

transformers' `split_special_tokens` applies to a whole prompt, and a Unigram vocabulary such as T5's finds
its special tokens all the same. So each special token gets an alias that no text holds. The parts that may
hold special tokens are rewritten with the aliases, for a copy of the tokenizer that knows only those.
"""

import json
import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer


class LiteralTokenizer:
    """Pass the plain parts through `escape`, build the prompt from them, and give that to `encode`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        # A single character has no other spelling.
        names = [name for name in added.union(tokenizer.all_special_tokens) if len(name) > 1]
        self._ids = dict(zip(names, tokenizer.convert_tokens_to_ids(names), strict=True))
        self._control_ids = set(self._ids.values()) - {tokenizer.unk_token_id}
        salt = secrets.token_hex(8)
        self._aliases = {name: f"x{salt}{number}x" for number, name in enumerate(names)}

    def holds_special(self, text: str) -> bool:
        """Whether the tokenizer would find a special token in the text, also after normalising it."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        unknown = self._tokenizer.unk_token
        return not self._control_ids.isdisjoint(ids) or (unknown in self._ids and unknown in text)

    def escape(self, text: str) -> str:
        """Swap each special token with its alias. In `encode`, a second swap restores the plain parts."""
        return self._pattern.sub(lambda match: self._swaps[match[0]], text)

    def encode(self, prompt: str, add_special_tokens: bool) -> list[int]:
        prompt = self.escape(prompt)
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return self._renamed.encode(prompt, add_special_tokens=add_special_tokens).ids
        # A tokenizer written in Python treats the text between special tokens piece by piece anyway.
        ids = []
        for place, part in enumerate(re.split(f"({'|'.join(self._aliases.values())})", prompt)):
            if place % 2:
                ids.append(self._ids[self._swaps[part]])
            elif part:
                ids += self._tokenizer.encode(part, add_special_tokens=False, split_special_tokens=True)
        return self._tokenizer.build_inputs_with_special_tokens(ids) if add_special_tokens else ids

    @cached_property
    def _swaps(self) -> dict[str, str]:
        return self._aliases | {alias: name for name, alias in self._aliases.items()}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._swaps, key=len, reverse=True))))

    @cached_property
    def _renamed(self) -> Tokenizer:
        def rename(name: str) -> str:
            return self._aliases.get(name, name)

        state = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        for token in state["added_tokens"]:
            token["content"] = rename(token["content"])
        model = state["model"]
        if model["type"] == "Unigram":
            model["vocab"] = [[rename(piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {rename(piece): token for piece, token in model["vocab"].items()}
            model["unk_token"] = rename(model["unk_token"])
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if self._aliases.keys().isdisjoint([*pair, "".join(pair)])
            ]
        return Tokenizer.from_str(json.dumps(state))
