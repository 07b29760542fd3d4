"""A sample in a safetensors file, which holds no code.

Each field is a tensor under its own name, with `draws.` in front of the nested ones. The metadata
hold the format's name and version, the settings as JSON, and a checksum of everything else.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import WatermarkingConfig

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.samples.fields import BATCHED, field_names, mapped
from sbs_decode.search.checks import as_python
from sbs_decode.writing import replace_file

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

FORMAT = "sbs_decode.Samples"
FORMAT_VERSION = "2"

# JSON lacks these types, so each is stored as an object whose one key names it.
_TAGGED: dict[str, Any] = {"tuple": tuple, "dict": dict, "watermarking": WatermarkingConfig.from_dict}


def save(samples: Samples, path: str | os.PathLike[str]) -> None:
    target = Path(path).resolve()  # a link keeps pointing at the file
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is a folder or a device: give the name of a file")
    tensors: dict[str, Tensor] = {}
    metadata = {"format": FORMAT, "format_version": FORMAT_VERSION}
    for prefix, part in (("", samples), ("draws.", samples.draws)):
        if part is not None:
            fields = {"prompts": part.prompts} | mapped(part, Tensor.detach, *BATCHED)
            tensors |= {prefix + name: _own_copy(tensor) for name, tensor in fields.items()}
            settings = {name: _encoded(value, name) for name, value in part.settings.items()}
            metadata[prefix + "settings"] = json.dumps(settings)
    metadata["checksum"] = _checksum(tensors, metadata)
    target.parent.mkdir(parents=True, exist_ok=True)
    replace_file(target, [safetensors.torch.save(tensors, metadata)])


def load(cls: type[Samples], path: str | os.PathLike[str]) -> Samples:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or was not written by `Samples.save`: {error}") from None
    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise InputError(f"{path} is damaged: its content does not match its checksum")
    # Version 1 differs only in its trace, `trail.*`, which lacks the tokens. `extend` searches again instead.
    tensors = {name: _own_copy(tensor) for name, tensor in tensors.items() if "trail." not in name}

    def build(prefix: str, draws: Samples | None = None) -> Samples:
        names = [prefix + name for name in ("prompts", *field_names(cls, *BATCHED))]
        fields: dict[str, Any] = {
            name.removeprefix(prefix): tensors.pop(name) for name in names if name in tensors
        }
        settings = json.loads(metadata[prefix + "settings"])
        settings = {name: _decoded(value) for name, value in settings.items()}
        if "grammar" in settings:  # 0.2.0 did not say that it had masked
            settings.setdefault("conditional", False)
        return cls.from_rows(settings=settings, draws=draws, **fields)

    samples = build("", build("draws.") if "draws.settings" in metadata else None)
    if tensors:
        raise InputError(f"{path} holds `{min(tensors)}`, which is from a later release: upgrade sbs-decode")
    return samples


def _check_format(metadata: Mapping[str, str], path: str | os.PathLike[str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} is a safetensors file, but was not written by `Samples.save`")
    if (version := metadata.get("format_version")) not in ("1", FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}"
        )


def _own_copy(tensor: Tensor) -> Tensor:
    """safetensors saves no views, and what it loads stays tied to the file."""
    return tensor.cpu().clone(memory_format=torch.contiguous_format)


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _encoded(value: Any, setting: str) -> Any:
    value = as_python(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return [_encoded(each, setting) for each in value]
    if isinstance(value, tuple):
        return {"tuple": _encoded(list(value), setting)}
    if isinstance(value, Mapping):
        return {"dict": _encoded([*map(list, value.items())], setting)}
    if isinstance(value, WatermarkingConfig):
        return {"watermarking": _encoded(value.to_dict(), setting)}
    raise InputTypeError(
        f"the setting `{setting}` cannot be saved, because of its type {type(value).__name__}"
    )


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        [(tag, content)] = value.items()
        return _TAGGED[tag](_decoded(content))
    return [*map(_decoded, value)] if isinstance(value, list) else value
