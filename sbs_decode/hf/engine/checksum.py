"""Checksums of a model's weights that are the same on every device."""

import hashlib
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Words are summed in lanes and in blocks. A word that moves changes a sum unless it keeps both.
_LANES, _ROUNDS_PER_BLOCK = 509, 64


class Checksum(NamedTuple):
    lanes: bytes
    """Saved samples hold a digest of these, so their method cannot change."""
    blocks: bytes


Checksums = dict[Tensor, Checksum]


def weight_checksums(model: nn.Module) -> Checksums:
    """It reads every weight once. torch's version counters would be cheaper, but miss writes to `.data`."""
    by_device = defaultdict(list)
    checksums: Checksums = {}
    for weight in model.parameters():
        if not weight.is_meta and not hasattr(weight, "__tensor_flatten__"):  # offloaded, sharded or wrapped
            by_device[weight.device].append(weight)
            checksums[weight] = Checksum(b"", b"")
    for weights in by_device.values():
        sums = [each for weight in weights for each in _sums(weight.data)]
        on_host = torch.cat(sums).cpu().split([*map(len, sums)])  # one wait per device
        hashes = [hashlib.sha256(each.numpy().data).digest() for each in on_host]
        checksums.update(zip(weights, map(Checksum, hashes[::2], hashes[1::2]), strict=True))
    return checksums


def _sums(weight: Tensor) -> tuple[Tensor, Tensor]:
    """As bytes: the lanes' sums, followed by what fills no whole round of them, and the blocks' sums."""
    data = weight.reshape(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % (8 * _LANES)
    if not whole:
        return data, data[:0]
    rounds = data[:whole].view(torch.int64).view(-1, _LANES)
    first = len(rounds) % _ROUNDS_PER_BLOCK
    sums = torch.cat([rounds[:first], rounds[first:].view(-1, _ROUNDS_PER_BLOCK, _LANES).sum(1)])
    return torch.cat([sums.sum(0).view(torch.uint8), data[whole:]]), sums.sum(1).view(torch.uint8)
