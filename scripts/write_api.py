"""Write docs/api.md from the signatures and docstrings. A test fails while that page is out of date."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
HEAD = """<!-- Edit the docstrings, and run `python scripts/write_api.py`. -->

# Python API

Import each name from `sbs_decode`, unless its section names another module. That import changes nothing
global, and loads neither torch nor transformers. `sbs_decode.__version__` gives the version. In the shapes,
B is the number of inputs times `repeats`, k is the sample size, and V is the size of the vocabulary."""

# A title, an introduction, and paths under sbs_decode. A module stands for all its public names.
SECTIONS = [
    (
        "Drawing",
        "",
        "hf.sampling.sample hf.extending.extend rescore install optimize StochasticBeamLogitsProcessor",
    ),
    (
        "Results",
        "",
        "Samples Estimate estimators.comparison.Difference expected_score minimum_bayes_risk"
        " estimators.mbr.Decision",
    ),
    ("Baselines", "In `sbs_decode.estimators`.", "estimators"),
    ("Constraints", "", "Grammar StatefulLogitsProcessor"),
    (
        "Other engines",
        "`sample` and `extend` take a `VLLM` in place of the model. The other names are in"
        " `sbs_decode.strategies.rounds`, with [an example](vllm.md#other-engines).",
        "VLLM strategies.rounds.sample_in_rounds strategies.rounds.Request strategies.rounds.Continuation",
    ),
    ("Your own model", "", "stochastic_beam_search SequenceModel Prefixes"),
    ("Sampling designs", "In `sbs_decode.designs`. [The guide](designs.md) says which to choose.", "designs"),
    ("Errors", "In `sbs_decode.errors`. Base classes are in brackets.", "errors"),
]
# Classes that users get and never construct.
RESULTS = {"Samples", "Estimate", "Difference", "Decision", "Grammar", "Prefixes", "Request"}
# Members that only the package uses.
INTERNAL = {
    "Samples": "from_tree from_rows take cut by_key down_to text_codes token_log_residuals keys_wanted"
    " reference_tokens reference_ends reference_probs",
    "Estimate": "distances is_conditional limits root_keys input_keys",
    "Difference": "of joint",
    "Grammar": "matcher is_text needs_eos",
    "FailedInputError": "input_index",
    "UndefinedDistributionError": "after",
}
# Classes of which only these members are public.
ONLY = {
    "StochasticBeamLogitsProcessor": "",
    "VLLM": "",
    "Prefixes": "tokens inputs parents",
    "Design": "marginals joint_marginals from_marginals sample sample_indices log_prob entropy",
    "ConditionalPoisson": "log_marginals from_logits",
    **dict.fromkeys(
        ["Brewer", "DrawByDraw", "GumbelTopK", "Pareto", "Pivotal", "Sampford", "Systematic"], ""
    ),
}


def signature(item: griffe.Object) -> str:
    kinds, parts = griffe.ParameterKind, []
    for parameter in item.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if parameter.name not in ("self", "cls"):
            default = "" if stars or parameter.default is None else f"={constant(parameter.default, item)}"
            parts.append(stars + parameter.name + default)
    return f"{item.name}({', '.join(parts)})"


def constant(default: griffe.Expr | str, item: griffe.Object) -> str:
    """A default's value, in place of a module's constant or a dataclass's factory."""
    if isinstance(default, griffe.ExprName) and default.name.isupper():
        default = item.modules_collection[default.canonical_path].value
    return re.sub(r"^\(lambda: (.*)\)\(\)$", r"\1", str(default)).replace("'", '"')


def description(item: griffe.Object) -> tuple[list[str], list[str]]:
    """The docstring's paragraphs, and one list item for each argument."""
    paragraphs, arguments = [], []
    for section in item.docstring.parse("google", warnings=False) if item.docstring else []:
        if section.kind is griffe.DocstringSectionKind.parameters:
            arguments += [f"- `{each.name}`: {each.description}" for each in section.value]
        else:
            paragraphs += section.value.split("\n\n")
    return paragraphs, arguments


def members(item: griffe.Object) -> list[griffe.Object]:
    """A class's public members: the attributes, from the first base class on, and then the methods."""
    if not item.is_class:
        return []
    bases = [] if "Error" in item.name else item.mro()
    found = {name: each for owner in [*reversed(bases), item] for name, each in owner.members.items()}
    hidden = INTERNAL.get(item.name, "").split()
    public = [name for name in found if not name.startswith("_") and name not in hidden]
    names = ONLY[item.name].split() if item.name in ONLY else public
    return sorted((found[name] for name in names), key=is_method)


def is_method(member: griffe.Object) -> bool:
    return member.is_function and not any("property" in str(each.value) for each in member.decorators)


def label(item: griffe.Object) -> str:
    if "Error" in item.name:
        return f"`{item.name}({', '.join(map(str, item.bases))})`"
    is_called = is_method(item) or (item.is_class and item.name not in RESULTS and item.parameters)
    return f"`{signature(item) if is_called else item.name}`"


def list_item(item: griffe.Object, indent: str = "") -> Iterator[str]:
    text, arguments = description(item)
    yield f"{indent}- {label(item)}: {' '.join(text)}".removesuffix(": ")
    yield from (f"{indent}    {argument}" for argument in arguments)
    for member in members(item):
        yield from list_item(member, indent + "    ")


def entry(item: griffe.Object) -> Iterator[str]:
    text, arguments = description(item)
    yield f"### {item.name}"
    if "(" in label(item):
        yield label(item)
    yield from [*text, *arguments]
    for member in members(item):
        yield from list_item(member)


def listing(module: griffe.Module) -> Iterator[str]:
    public = [module[name] for name in module.exports or module.members if module[name].is_public]
    for item in sorted(public, key=lambda each: (not each.is_class, each.name != "Design")):
        yield from list_item(item)


def page() -> str:
    package = griffe.load("sbs_decode", search_paths=[ROOT], allow_inspection=False)
    paragraphs = HEAD.split("\n\n")
    for title, introduction, paths in SECTIONS:
        paragraphs += [f"## {title}", introduction]
        for item in (package[path] for path in paths.split()):
            paragraphs += listing(item) if item.is_module else entry(item)
    text = "\n\n".join(map(wrapped, filter(None, paragraphs)))
    return re.sub(r"(?m)^((?:- |  ).*\n)\n(?= *- )", r"\1", text) + "\n"


def wrapped(paragraph: str) -> str:
    bullet = re.match(r"( *- )?", paragraph)[0]
    options = {"subsequent_indent": " " * len(bullet), "break_long_words": False, "break_on_hyphens": False}
    # A line that began with a minus or a plus would begin a list.
    text = re.sub(r" (?=[-+*] )", "\0", paragraph.removeprefix(bullet))
    return textwrap.fill(text, 120, initial_indent=bullet, **options).replace("\0", " ")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
