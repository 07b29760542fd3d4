"""The answer in a reply, and whether it is that of a reference."""

import re
from decimal import Decimal

from sbs_decode.errors import InputError
from sbs_decode.text.strings import composed

# As in JSON, so that a code with leading zeros stays a text.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")


def is_exact_match(text: str, references: list[str], pattern: re.Pattern[str] | None) -> bool:
    """A reference in which the pattern finds nothing is the answer itself."""
    answer = _value(_answer(composed(text), pattern))
    return any(answer == _value(_answer(each, pattern) or each.strip()) for each in references)


def check_references(references: list[list[str]], pattern: re.Pattern[str]) -> None:
    """Refuse a pattern that reads part of a number, under which 2,000 would equal 1,000."""
    for line, group in enumerate(references, 1):
        for match in filter(None, (_last_match(each, pattern) for each in group)):
            before, after = match.string[: match.start()], match.string[match.end() :]
            left, right = re.split(r"\s", before)[-1], re.split(r"\s", after)[0]
            if (match[0][:1].isdigit() and re.search(r"\d|[-\u2212.]$", left)) or (
                match[0][-1:].isdigit() and re.search(r"\d", right)
            ):
                raise InputError(
                    f"--extract reads only {match[0]!r} of {left + match[0] + right!r:.60} in the "
                    f"reference of line {line}: give a pattern that matches the whole answer"
                )


def _answer(text: str, pattern: re.Pattern[str] | None) -> str | None:
    if pattern is None:
        return text.strip()
    return (match := _last_match(text, pattern)) and _content(match)


def _last_match(text: str, pattern: re.Pattern[str]) -> re.Match[str] | None:
    return next(reversed([each for each in pattern.finditer(text) if _content(each)]), None)


def _content(match: re.Match[str]) -> str:
    """The first group that took part, or else the whole."""
    return next(filter(None, match.groups() or [match[0]]), "").strip()


def _value(answer: str | None) -> Decimal | str | None:
    return Decimal(answer) if answer and _NUMBER.fullmatch(answer) else answer
