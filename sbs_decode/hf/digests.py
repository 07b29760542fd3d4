"""A 64-bit hash of each input of a call. It keys the noise, and shows `extend` a changed input."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_NOT_INPUTS = ("attention_mask", "decoder_attention_mask", "seed")
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "scaling")


def input_digests(arguments: dict[str, Any], batch_size: int) -> list[int]:
    """Hash the tensors among the arguments of `generate`. Their names, devices and padding do not count."""
    mask = arguments.get("attention_mask")
    mask = mask.cpu().bool() if torch.is_tensor(mask) else None
    parts: list[list[bytes]] = [[] for _ in range(batch_size)]
    for tensor in _tensors(arguments):
        if tensor.shape[:1] != (batch_size,):  # such as the patches of all images in one list
            hashes = [_hash(tensor)] * batch_size
        elif mask is not None and tensor.shape[:2] == mask.shape and not mask.all():
            hashes = [_hash(row[is_text]) for row, is_text in zip(tensor, mask, strict=True)]
        else:
            hashes = [*map(_hash, tensor)]
        for own, digest in zip(parts, hashes, strict=True):
            own.append(digest)
    return [combine(sorted(own)) for own in parts]


def adapter_digest(model: nn.Module) -> int:
    """Which of PEFT's adapters are in force and how strongly, which no weight shows. It is 0 without any."""
    states = [
        repr([getattr(module, name, None) for name in _ADAPTER_STATE]).encode()
        for module in model.modules()
        if hasattr(type(module), "adapter_layer_names")
    ]
    return combine(states) if states else 0


def combine(digests: Iterable[bytes]) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(digests)).digest()[:8], signed=True)


def _tensors(arguments: dict[str, Any]) -> Iterator[Tensor]:
    for name, value in arguments.items():
        if name.endswith("encoder_outputs") and value is not None:
            yield from _tensors(value if isinstance(value, dict) else {"states": value[0]})
        elif isinstance(value, dict) and name in ("image", "video"):
            yield from _tensors(value)
        elif torch.is_tensor(value) and name not in _NOT_INPUTS and not name.endswith("token_id"):
            value = value.detach().cpu()
            yield value.float() if value.is_floating_point() else value.long()


def _hash(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().numpy().data).digest()
