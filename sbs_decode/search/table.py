"""What a search writes down lives on the host, in numpy arrays, whose small operations cost a microsecond."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Table:
    """Columns that grow together. Row -1 is never written, so it reads as each column's default."""

    def __init__(self, **defaults: float) -> None:
        self.size, self._capacity, self._defaults = 0, 0, defaults
        vars(self).update({name: np.full(0, default) for name, default in defaults.items()})

    def _append(self, count: int, **values: Any) -> Array:
        """The numbers of the new rows."""
        columns, start = vars(self), self.size
        self.size += count
        if self.size >= self._capacity:
            self._capacity = 2 * self.size + 256
            for name, default in self._defaults.items():
                old, columns[name] = columns[name], np.full(self._capacity, default)
                columns[name][:start] = old[:start]
        for name, value in values.items():
            columns[name][start : self.size] = value
        return np.arange(start, self.size)


def places(values: Array, among: Array) -> Array:
    """Where each of the values stands among the others, or -1."""
    order = among.argsort()
    found = order.take(among.searchsorted(values, sorter=order), mode="clip")
    return np.where(among[found] == values, found, -1)


def ranks(groups: Array) -> Array:
    """Each entry's place within its group, given the groups in ascending order."""
    return np.arange(len(groups)) - groups.searchsorted(groups)
