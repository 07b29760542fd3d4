"""The settings of a run, as read from a YAML file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from sbs_decode.errors import InputError
from sbs_decode.search.checks import MAX_K
from sbs_decode.strategies import find_strategy

Item = TypeVar("Item")


def _other_strategy(name: str) -> str:
    find_strategy(name)
    if name == "stochastic_beam":
        raise InputError(f"{name} always runs, at `sizes`")
    return name


Count = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=1, le=MAX_K)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Penalty = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, lt=1)]
Grid = Annotated[list[Item], Field(min_length=1), AfterValidator(lambda values: sorted(set(values)))]

_TENTHS = [step / 10 for step in range(1, 9)]
_SHOWN = ["monte_carlo", "importance", "normalized", "default", "beam", "beam_normalized"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Data(_Section):
    """Two aligned files, or a data set of the `datasets` library, or a test set of sacrebleu."""

    source: str | None = None
    reference: str | None = None
    encoding: str = "utf-8"
    dataset: str | None = None
    test_set: str | None = None
    languages: Annotated[str, Field(pattern=r"^[^-]+-[^-]+$")] = "en-fr"

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        given = [name for name in ("source", "reference", "dataset", "test_set") if getattr(self, name)]
        if given not in (["source", "reference"], ["dataset"], ["test_set"]):
            raise InputError(
                f"give source and reference, or dataset, or test_set; got {' and '.join(given) or 'none'}"
            )
        return self

    @property
    def stated_languages(self) -> tuple[str, str] | tuple[None, None]:
        """The source and the target language. The default picks a pair to read, but says nothing of files."""
        if self.source and "languages" not in self.model_fields_set:
            return None, None
        source, target = self.languages.split("-")
        return source, target


class Diversity(_Section):
    sentences: Count | None = None
    sizes: Grid[Size] = [5, 10, 20]
    temperatures: Grid[Positive] = _TENTHS
    penalties: Grid[Penalty] = _TENTHS
    top_p: Grid[Share] | None = None
    epsilon: Grid[Share] | None = None
    batch_size: Count | None = None


class Estimation(_Section):
    sentences: Count = 3
    lines: Grid[Count] | None = None
    min_words: Count = 14
    max_words: Count = 16
    temperatures: Grid[Positive] = [0.05, 0.1, 0.2, 0.5]
    sizes: Grid[Size] = [1, 2, 3, 5, 10, 20, 50, 100, 250]
    repetitions: Annotated[int, Field(ge=2)] = 100
    reference_size: Size = 1000
    reference_repetitions: Annotated[int, Field(ge=2)] = 10
    other_strategies: dict[Annotated[str, AfterValidator(_other_strategy)], Grid[Size]] = {}
    estimators: Annotated[list[str], Field(min_length=1)] = _SHOWN

    @model_validator(mode="after")
    def _shows_only_what_runs(self) -> Self:
        others = [f"{name}{end}" for name in self.other_strategies for end in ("", "_normalized")]
        if unknown := set(self.estimators) - set(known := [*_SHOWN, "unordered_set", *others]):
            raise InputError(f"`estimators` has {min(unknown)}, and this run has only {', '.join(known)}")
        return self


class Config(_Section):
    model: str
    prefix: str = ""
    chat: bool = False
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    seed: int = 0
    settings: dict[str, Any] = {}
    out: str
    data: Data
    diversity: Diversity = Diversity()
    estimation: Estimation = Estimation()


def load_config(path: Path, **overrides: str | None) -> Config:
    """Read and check a config. Paths in the file are relative to it, and overrides are taken as given.

    The overrides are `model`, `prefix`, `out`, and the data's `source`, `reference`, `encoding`,
    `source_lang` and `target_lang`.
    """
    settings = _read_yaml(path)
    given = {name: value for name, value in overrides.items() if value is not None}
    _anchor(settings, "out", path.parent)
    if isinstance(data := settings.setdefault("data", {}), dict):
        _anchor(data, "source", path.parent)
        _anchor(data, "reference", path.parent)
        if given.keys() & {"source", "reference"}:
            if not given.keys() >= {"source", "reference"}:
                raise InputError("`source` and `reference` are aligned line by line, so give both")
            data |= {"dataset": None, "test_set": None}
        if given.keys() & {"source_lang", "target_lang"}:
            source, _, target = str(data.get("languages", "")).partition("-")
            pair = given.pop("source_lang", source), given.pop("target_lang", target)
            if not all(pair):
                raise InputError(
                    "the config has no data.languages, so give both `source_lang` and `target_lang`"
                )
            data["languages"] = "-".join(code.replace("-", "_") for code in pair)
        data |= {name: given.pop(name) for name in Data.model_fields.keys() & given}
    try:
        return Config.model_validate(settings | given)
    except ValidationError as error:
        raise InputError(f"{path}: {'; '.join(map(_describe, error.errors()))}") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# PyYAML reads 1e-3 as text, for want of a decimal point.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+[eE][-+]?\d+$"), list("0123456789"))


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except ValueError as error:  # PyYAML takes a value such as 2024-13-01 for a date
        raise InputError(f"{path}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} is not a config: it must hold lines such as `model: google-t5/t5-small`")
    return settings


def _anchor(section: dict[str, Any], key: str, folder: Path) -> None:
    if isinstance(section.get(key), str) and section[key]:
        section[key] = str((folder / Path(section[key]).expanduser()).resolve())


def _describe(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"] if not isinstance(part, int) and part != "[key]")
    match error["type"]:
        case "extra_forbidden":
            return f"unknown key {key}"
        case "missing":
            return f"{key} is missing"
        case "value_error":
            return f"{key}: {error['ctx']['error']}"
        case "model_type":
            return f"{key} must be a section of keys, got {error['input']!r}"
    return f"{key}: {error['msg'].lower()}, got {error['input']!r}"
