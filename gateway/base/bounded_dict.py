"""A dict of limited size, for caches that every call reads. A look-up in cachetools' costs far more."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(OrderedDict[K, V]):
    """When it is full, a new key takes the place of the oldest."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= self._limit and key not in self:
            self.popitem(last=False)
        super().__setitem__(key, value)
