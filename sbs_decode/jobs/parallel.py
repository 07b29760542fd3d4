"""Sources and the references that stand on the same lines."""

from collections.abc import Mapping, Sequence

from sbs_decode.errors import InputError


def check_aligned(sources: Sequence[object], references: Sequence[object], name: str) -> None:
    """A line that is blank on one side only is an error, since the sides are then likely misaligned."""
    for line, (source, group) in enumerate(zip(sources, references, strict=True), 1):
        if bool(source) != bool(group):
            fault = "has no reference" if source else "is blank, but has a reference"
            raise InputError(f"line {line} of {name} {fault}: are the two sides aligned?")


def choose_tokenizer(
    references: Mapping[int, Sequence[str]], target_lang: str | None, tokenize: str | None = None
) -> str:
    """The name of BLEU's tokenizer for a whole test set, given the references of each line."""
    from sbs_decode.estimators.metrics import UnsplitTextError, bleu_tokenizer

    lines = [line for line, group in references.items() if group]
    try:
        return bleu_tokenizer([references[line] for line in lines], target_lang, tokenize)
    except UnsplitTextError as error:
        raise InputError(
            f"the reference on line {lines[error.input_index]} is in a script that BLEU's default tokenizer "
            "cannot split into words: name the references' language with `target_lang`, such as zh, ja or th"
        ) from error
