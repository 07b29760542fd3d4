"""Select, join and move samples along B, so that they can still be estimated from and extended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.estimators.arguments import input_keys
from sbs_decode.samples.fields import BATCHED, field_names, joined, mapped
from sbs_decode.search.checks import as_python
from sbs_decode.search.devices import float64_device

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

# The settings in which joined samples may differ. The fields hold each input's own noise and length limit.
_PER_CALL = ("seed", "repeats", "max_new_tokens", "max_expansions")


def select(samples: Samples, inputs: Any, repeats: int = 1) -> Samples:
    """The chosen searches must come in whole groups of `repeats`."""
    index = _as_index(inputs, len(samples.valid))
    fields = mapped(samples, lambda field: field[index], *BATCHED)
    if samples.settings.get("repeats", 1) != repeats:
        fields["input_keys"] = input_keys(samples)[index]
    settings = dict(samples.settings)
    for name in ("seed", "grammar"):
        if isinstance(settings.get(name), list):
            values = _per_search(samples, name)
            settings[name] = [values[search] for search in index.tolist()[::repeats]]
    if "repeats" in settings:
        settings["repeats"] = repeats
    if "max_new_tokens" in settings and has_mixed_limits(samples) and len(index):
        settings["max_new_tokens"] = int(fields["max_length"].max())
    draws = samples.draws and select(samples.draws, index, repeats)
    return samples.from_rows(prompts=samples.prompts[index], settings=settings, draws=draws, **fields)


def cat(cls: type[Samples], parts: Sequence[Samples]) -> Samples:
    if not parts:
        raise InputError("there is nothing to join: pass at least one sample")
    for number, part in enumerate(parts):
        if not isinstance(part, cls):
            raise InputTypeError(f"only Samples can be joined, and part {number} is a {type(part).__name__}")
        _check_alike(parts[0], part, number)
    settings = _joined_settings(parts)
    width, pad_token_id = max(part.prompts.shape[1] for part in parts), settings.get("pad_token_id") or 0
    prompts = [F.pad(part.prompts, (width - part.prompts.shape[1], 0), value=pad_token_id) for part in parts]
    draws = parts[0].draws and cat(cls, [part["draws"] for part in parts])
    fields, keys = joined(parts), torch.cat([*map(input_keys, parts)])
    if settings.get("repeats", 1) == 1 and keys.any():
        fields["input_keys"] = keys
    return cls.from_rows(prompts=torch.cat(prompts), settings=settings, draws=draws, **fields)


def move(samples: Samples, device: torch.device | str) -> Samples:
    state = float64_device(torch.device(device))
    fields = mapped(samples, lambda field: field.to(state), *BATCHED)
    draws = samples.draws and move(samples.draws, device)
    prompts = samples.prompts.to(device)
    return samples.from_rows(prompts=prompts, settings=dict(samples.settings), draws=draws, **fields)


def has_mixed_limits(samples: Samples) -> bool:
    return samples.max_length is not None and len(set(samples.max_length.tolist())) > 1


def _as_index(inputs: Any, batch_size: int) -> Tensor:
    searches = torch.arange(batch_size, device="cpu")
    if isinstance(inputs, slice):
        return torch.tensor(range(batch_size)[inputs], dtype=torch.long, device="cpu")
    try:
        index = torch.atleast_1d(torch.tensor(as_python(inputs), device="cpu"))
        if index.ndim > 1:
            raise IndexError(f"got shape {list(index.shape)}")
        return searches[index] if len(index) else searches[:0]
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"`select` takes an index below {batch_size}, a list of them, a slice or a mask "
            f"of length {batch_size}: {error}"
        ) from None


def _per_search(samples: Samples, name: str) -> list[Any]:
    value, repeats = samples.settings[name], samples.settings.get("repeats", 1)
    values = value if isinstance(value, list) else [value] * (len(samples.valid) // repeats)
    return [each for each in values for _ in range(repeats)]


def _joined_settings(parts: Sequence[Samples]) -> dict[str, Any]:
    settings = dict(parts[0].settings)
    seeds, repeats, limits, budgets = ([part.settings.get(name) for part in parts] for name in _PER_CALL)
    if len(set(repeats)) > 1:
        settings["repeats"] = 1
    if all(isinstance(seed, list) for seed in seeds):
        per_search = [seed for part in parts for seed in _per_search(part, "seed")]
        settings["seed"] = per_search[:: settings.get("repeats", 1)]
    elif any(seed != seeds[0] for seed in seeds):
        settings["seed"] = None
    grammars = [part.settings.get("grammar") for part in parts]
    if any(isinstance(each, list) or each != grammars[0] for each in grammars):
        per_search = [each for part in parts for each in _per_search(part, "grammar")]
        settings["grammar"] = per_search[:: settings.get("repeats", 1)]
    if "max_new_tokens" in settings:
        settings["max_new_tokens"] = max(filter(None, limits), default=None)
    if any(budgets):
        settings["max_expansions"] = max(filter(None, budgets))
    return settings


def _check_alike(first: Samples, part: Samples, number: int) -> None:
    def refuse(difference: str, remedy: str = "") -> InputError:
        return InputError(f"samples 0 and {number} cannot be joined, because {difference}{remedy}")

    for name in sorted((first.settings.keys() | part.settings.keys()) - set(_PER_CALL)):
        ours, theirs = first.settings.get(name), part.settings.get(name)
        if ours != theirs and not (name == "grammar" and ours and theirs):
            raise refuse(
                f"they were drawn with {name}={ours!r:.80} and {name}={theirs!r:.80}",
                ": to compare them in one table, join their `records`",
            )
    # Without a trail, `extend` searches again.
    for name in (*field_names(first, *BATCHED), "draws"):
        if name not in ("trail", "input_keys") and (name in first) != (name in part):
            raise refuse(f"only one of them has `{name}`")
    if first.sequences.device != part.sequences.device:
        raise refuse(
            f"they are on {first.sequences.device} and {part.sequences.device}", ": move one with `to`"
        )
    # With no threshold to tell otherwise, a filler says that no sequence is left.
    if (first.draws or first).threshold is None and first.valid.shape[1] != part.valid.shape[1]:
        raise refuse(
            f"they have {first.valid.shape[1]} and {part.valid.shape[1]} rows per input",
            ', and only "stochastic_beam" allows different numbers',
        )
