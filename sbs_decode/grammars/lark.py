"""Forms of a Lark grammar in which llguidance's greedy lexer loses no text."""

import re

_LITERAL, _RULE = r'"(?:\\.|[^"\\\n])*"i?', r"(?<![\w%-])_?[a-z][\w-]*"
_PIECES = re.compile(rf"(?://|#|%import).*|{_LITERAL}|/(?:\\.|[^/\\])+/[a-z]*|%\w+|\.\.|{_RULE}")
_CHARACTERS = re.compile(r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|.")


def depth_of(rules: str) -> int:
    """The longest chain of definitions that a walk from each of them follows."""
    code = _PIECES.sub(lambda match: match[0] if re.fullmatch(_RULE, match[0]) else "", rules)
    _, *parts = re.split(r"(?m)^\s*[?!]?([\w-]+)[^:\n]*:", code)
    uses = {name: re.findall(r"[\w-]+", body) for name, body in zip(parts[::2], parts[1::2], strict=True)}
    depths: dict[str, int] = {}
    waiting = [(name, False) for name in reversed(uses)]
    while waiting:
        name, is_leaving = waiting.pop()
        if is_leaving:
            depths[name] = 1 + max((depths.get(each, 0) for each in uses[name]), default=0)
        elif name in uses and name not in depths:
            depths[name] = 0
            waiting += [(name, True), *((each, False) for each in uses[name])]
    return max(depths.values(), default=0)


def without_lexer(rules: str) -> list[str]:
    """Grammars for the same texts, of which the first that compiles is best.

    Rules without recursion can be one terminal, and literals alone can be read character by character.
    """
    pieces = [each for each in _PIECES.findall(rules) if not each.startswith(("//", "#"))]
    if any(each[0] == "%" and not each.startswith("%import") for each in pieces):
        return []

    def terminal(match: re.Match[str]) -> str:
        return f"RULE_{match[0].encode().hex().upper()}" if re.fullmatch(_RULE, match[0]) else match[0]

    def characters(match: re.Match[str]) -> str:
        text, _, flag = match[0][1:].rpartition('"')
        parts = _CHARACTERS.findall(text) if match[0][0] == '"' else []
        return "(" + " ".join(f'"{each}"{flag}' for each in parts) + ")" if parts else match[0]

    plain = re.sub(r"(?m)^(\s*)[?!](?=\w)", r"\1", rules)  # these marks only shape a parse tree
    forms = [f"{_PIECES.sub(terminal, plain)}\nstart: {_PIECES.sub(terminal, 'start')}"]
    return forms + [_PIECES.sub(characters, rules)] * all(each[0] not in "/%." for each in pieces)
