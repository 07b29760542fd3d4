"""Counter-based noise: every node of the search tree has a 64-bit key, and the key fixes its noise.

A key depends only on the seed and the path to the node. A sample therefore does not depend on the
batch, on k, or on the order in which nodes are visited.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.search.checks import as_python

Seed = int | Sequence[int] | Tensor | None


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_INCREMENT = _signed(0x9E3779B97F4A7C15)
_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))
_MAX_KEPT_COUNT = 1024  # enough for the blocks of a million tokens
_constants: dict[torch.device, tuple[Tensor, Tensor]] = {}


def _top_bits(keys: Tensor, dropped: int) -> Tensor:
    # torch shifts signed integers arithmetically, so the copies of the sign bit are masked off.
    return (keys >> dropped).bitwise_and_((1 << 64 - dropped) - 1)


def child_keys(keys: Tensor, children: Tensor) -> Tensor:
    """The key of child number `children` of each node. The two int64 tensors broadcast."""
    return _mix(keys + (children + 1) * _INCREMENT)


def first_child_keys(keys: Tensor, count: int) -> Tensor:
    """`[..., count]`: `child_keys` for children 0 to `count` - 1, in fewer operations."""
    if count > _MAX_KEPT_COUNT:
        return child_keys(keys[..., None], torch.arange(count, device=keys.device))
    return _mix(keys[..., None] + _constants_on(keys.device)[0][:count])


def _constants_on(device: torch.device) -> tuple[Tensor, Tensor]:
    """The first multiples of the increment, and 2^-53.

    A compiled step reads them as inputs. Inductor would compute the multiples in 32 bits.
    """
    if device not in _constants:
        multiples = torch.arange(1, _MAX_KEPT_COUNT + 1, device=device) * _INCREMENT
        _constants[device] = multiples, torch.full((), 2.0**-53, dtype=torch.float64, device=device)
    return _constants[device]


def _mix(mixed: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        mixed.bitwise_xor_(_top_bits(mixed, shift)).mul_(multiplier)
    return mixed.bitwise_xor_(_top_bits(mixed, 31))


def uniform(keys: Tensor) -> Tensor:
    """One float64 per key, uniform on the open interval (0, 1)."""
    return torch.add(_constants_on(keys.device)[1], _top_bits(keys, 12), alpha=2.0**-52)


def resolve_seed(seed: Seed) -> int | list[int]:
    """The seed as plain integers. A missing one is drawn from torch's global generator."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    values = as_python(seed)
    try:
        return [*map(operator.index, values)] if isinstance(values, Sequence) else operator.index(values)
    except TypeError:
        raise InputTypeError(f"seed must be an integer or one integer per input, got {seed!r}") from None


def root_keys(seed: Seed, batch_size: int, repeats: int = 1, digests: Sequence[int] | None = None) -> Tensor:
    """`[batch_size, repeats]`: one key per search.

    Under one integer seed, an input's keys depend on its 64-bit digest, and on how many equal inputs stand
    before it. Different inputs then get independent noise even if they come in separate calls.
    """
    seed = resolve_seed(seed)
    if not isinstance(seed, int):
        if len(seed) != batch_size:
            raise InputError(
                f"got {len(seed)} seeds for {batch_size} inputs: pass one integer, or one per input"
            )
        return first_child_keys(_scrambled(seed), repeats)
    if digests is None:
        return first_child_keys(_scrambled([seed]), batch_size * repeats).view(batch_size, repeats)
    counters: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
    copies_before = torch.tensor([next(counters[digest]) for digest in digests])
    keys = child_keys(_scrambled([seed]), torch.tensor(digests))
    return child_keys(keys[:, None], copies_before[:, None] * repeats + torch.arange(repeats))


def _scrambled(seeds: Sequence[int]) -> Tensor:
    return first_child_keys(torch.tensor([_signed(seed) for seed in seeds]), 1)[:, 0]
