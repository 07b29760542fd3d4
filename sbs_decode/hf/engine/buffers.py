"""Where the masked cache gets its memory, and in which sizes."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from sbs_decode.hf import compat

_SPARE_SHAPES = 3


class Buffers:
    """Of just the size that is asked for."""

    is_static = False
    """Whether attention reads whole buffers, so that it takes few shapes."""
    steps_ahead = 32
    """New buffers have room for at least this many steps."""

    def size(self, needed: int) -> int:
        return needed

    def zeros(self, name: Hashable, like: Tensor, *shape: int) -> Tensor:
        """Entries that a mask hides are still multiplied, so they must be finite."""
        return like.new_zeros(shape)

    def give_back(self, name: Hashable, buffer: Tensor) -> None:
        pass


class BucketedBuffers(Buffers):
    """In powers of two, since an accelerator plans attention once for each shape."""

    is_static = True
    smallest = 32

    def size(self, needed: int) -> int:
        return max(self.smallest, 1 << (needed - 1).bit_length())


class ReusedBuffers(BucketedBuffers):
    """Kept from call to call, since a CUDA graph holds their addresses. Each new size costs a compilation."""

    smallest = 64
    steps_ahead = 128

    def __init__(self) -> None:
        self._spare: dict[Hashable, dict[Any, Tensor]] = {}

    def zeros(self, name: Hashable, like: Tensor, *shape: int) -> Tensor:
        buffer = self._spare.get(name, {}).pop((shape, like.dtype, like.device), None)
        return compat.with_static_address(like.new_zeros(shape)) if buffer is None else buffer.zero_()

    def give_back(self, name: Hashable, buffer: Tensor) -> None:
        spare = self._spare.setdefault(name, {})
        spare[buffer.shape, buffer.dtype, buffer.device] = buffer
        if len(spare) > _SPARE_SHAPES:
            del spare[next(iter(spare))]
