"""Checksums of a model's weights that are the same on every device."""

import hashlib
from collections import defaultdict

import torch
from torch import Tensor, nn

# Words are summed in this many lanes. A prime, so that moving rows or columns moves words between lanes.
_LANES = 509

Checksums = dict[Tensor, bytes]


def weight_checksums(model: nn.Module) -> Checksums:
    """It reads every weight once. torch's version counters would be cheaper, but miss writes to `.data`."""
    by_device = defaultdict(list)
    checksums: Checksums = {}
    for weight in model.parameters():
        if not weight.is_meta and not hasattr(weight, "__tensor_flatten__"):  # offloaded, sharded or wrapped
            by_device[weight.device].append(weight)
            checksums[weight] = b""
    for weights in by_device.values():
        sums = [_lane_sums(weight.data) for weight in weights]
        on_host = torch.cat(sums).cpu().split([*map(len, sums)])  # one wait per device
        checksums.update(
            zip(weights, (hashlib.sha256(each.numpy().data).digest() for each in on_host), strict=True)
        )
    return checksums


def _lane_sums(weight: Tensor) -> Tensor:
    """As bytes, followed by those that fill no whole round of lanes."""
    data = weight.reshape(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % (8 * _LANES)
    if not whole:
        return data
    return torch.cat([data[:whole].view(torch.int64).view(-1, _LANES).sum(0).view(torch.uint8), data[whole:]])
