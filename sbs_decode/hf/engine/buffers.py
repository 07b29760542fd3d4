"""Where the masked cache gets its memory, and in which sizes."""

import math
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from torch import Tensor

from sbs_decode.hf import compat

# torch keeps CUDA graphs for each thread, and 2.11 only for the first that asks.
_threads: dict[str, threading.Thread] = {}


class Buffers:
    """In powers of two, since an accelerator plans attention once for each shape."""

    smallest = 32
    steps_ahead = 32
    """New buffers have room for at least this many steps."""

    def size(self, needed: int) -> int:
        return max(self.smallest, 1 << (needed - 1).bit_length())

    def zeros(self, name: Hashable, like: Tensor, *shape: int) -> Tensor:
        """It may overwrite the last of that name. Entries that a mask hides must still be finite."""
        return like.new_zeros(shape)


class ReusedBuffers(Buffers):
    """Kept from call to call, since a CUDA graph holds their addresses. Each new size costs a compilation.

    All shapes of one name share the memory of the largest so far.
    """

    smallest = 64
    steps_ahead = 128

    def __init__(self) -> None:
        self.kept: dict[Hashable, Tensor] = {}
        self.has_failed = self._is_lent = False

    def zeros(self, name: Hashable, like: Tensor, *shape: int) -> Tensor:
        count, kept = math.prod(shape), self.kept.get(name)
        if kept is None or len(kept) < count or (kept.dtype, kept.device) != (like.dtype, like.device):
            kept = self.kept[name] = like.new_empty(count)
        return compat.with_static_address(kept[:count].view(shape).zero_())

    @contextmanager
    def lent(self) -> Iterator["ReusedBuffers | None"]:
        """To one search at a time, in the first thread that asked for any. All others get None."""
        thread = threading.current_thread()
        if _threads.setdefault("graphs", thread) is not thread or self._is_lent or self.has_failed:
            yield None
            return
        self._is_lent = True
        try:
            yield self
        finally:
            self._is_lent = False
            if self.has_failed:
                self.kept.clear()
