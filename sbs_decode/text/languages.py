"""The language tags of multilingual translation models, such as NLLB, M2M100 and mBART."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from langcodes import Language

from sbs_decode.errors import InputError

_NLLB_TAG = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")


class Languages(NamedTuple):
    """The model's own codes for the languages in force. A model without language tags has none."""

    source: str | None = None
    target: str | None = None


def language_tags(tokenizer: Any) -> dict[str, int]:
    """The token of each language code. It is empty unless the tokenizer tags its sources."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    tags = getattr(tokenizer, "lang_code_to_id", None)
    if tags is None:
        codes = [*filter(_NLLB_TAG.fullmatch, tokenizer.all_special_tokens)]
        tags = dict(zip(codes, tokenizer.convert_tokens_to_ids(codes), strict=True))
    unknown = tokenizer.unk_token_id
    return {code: token for code, token in tags.items() if token != unknown}


def set_languages(model: Any, tokenizer: Any, source: str | None, target: str | None) -> Languages:
    """Make the tokenizer tag its sources, and the model start its outputs with the target's tag."""
    if marian_tags := getattr(tokenizer, "supported_language_codes", None):
        return Languages(target=target and find_code(target, [tag.strip("<>") for tag in marian_tags]))
    if not (tags := language_tags(tokenizer)):
        return Languages()
    config = model.generation_config
    # mBART-25 puts its tags last, and starts the decoder with the target's. The others generate it first.
    starts_decoder = not tokenizer.prefix_tokens and not hasattr(tokenizer, "legacy_behaviour")
    setting = "decoder_start_token_id" if starts_decoder else "forced_bos_token_id"

    # A checkpoint tuned for one pair names its target. A source alone may be the tokenizer's default.
    if own_target := next((code for code, token in tags.items() if token == getattr(config, setting)), None):
        own_source = tokenizer.init_kwargs.get("src_lang")
        source, target = source or (own_source if own_source != own_target else None), target or own_target
    if not source or not target:
        missing = [
            name for name, code in {"`source_lang`": source, "`target_lang`": target}.items() if not code
        ]
        raise InputError(
            f"this model translates between many languages: give {' and '.join(missing)}, "
            f"with a code such as {next(iter(tags))}"
        )
    source, target = find_code(source, tags), find_code(target, tags)
    tokenizer.src_lang, tokenizer.tgt_lang = source, target
    setattr(config, setting, tags[target])
    return Languages(source, target)


def with_marian_tag(text: str, tokenizer: Any, languages: Languages) -> str:
    """A Marian model with several target languages reads the wanted one at the start of its input."""
    tags = getattr(tokenizer, "supported_language_codes", ())
    if not tags or text.startswith(tuple(tags)):
        return text
    if languages.target:
        return f">>{languages.target}<< {text}"
    if len(tags) > 1:
        raise InputError(
            f"this model translates into many languages: give `target_lang`, or start with {tags[0]}"
        )
    return text


def find_code(wanted: str, codes: Collection[str]) -> str:
    """The model's code for a language in any usual spelling: "fr" finds fra_Latn, and "fra_Latn" fr_XX."""
    if wanted in codes:
        return wanted
    language = _parse(wanted)
    found = {
        code: own
        for code in codes
        if language and (own := _parse(code)) and own.language == language.language
    }
    if language and (len(found) > 1 or language.script):
        script = language.maximize().script
        fitting = [code for code, own in found.items() if own.script == script]
        fitting = fitting or [code for code, own in found.items() if own.script is None]
    else:
        fitting = list(found)
    if len(fitting) == 1:
        return fitting[0]
    problem = "no single language" if found else "no language"
    raise InputError(f"the model has {problem} {wanted!r}: choose from {', '.join(found or codes)}")


def _parse(code: str) -> Language | None:
    try:
        return Language.get(code).prefer_macrolanguage()
    except ValueError:
        return None
