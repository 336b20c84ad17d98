"""Counts durations in bins that grow by a fixed ratio, so that counts can be added up."""

import math
import operator
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

BIN_RATIO = 1.05  # so a bin's middle is within 2.5% of each duration in it


class Histogram(Struct, array_like=True, gc=False):
    first: int = 0  # the number of the first bin
    counts: list[int] = []
    slowest: float = 0

    @classmethod
    def of(cls, durations: list[float]) -> "Histogram":
        bins = Counter([round(math.log(each or 0.001, BIN_RATIO)) for each in durations])
        return cls(min(bins), [bins[number] for number in range(min(bins), max(bins) + 1)], max(durations))

    def add(self, other: "Histogram") -> None:
        self._cover(other.first, other.first + len(other.counts))
        span = slice(other.first - self.first, other.first - self.first + len(other.counts))
        self.counts[span] = map(operator.add, self.counts[span], other.counts)
        self.slowest = max(self.slowest, other.slowest)

    def durations(self) -> Iterator[tuple[float, int]]:
        """The middle of each bin that is in use, with its count."""
        for number, calls in enumerate(self.counts, self.first):
            if calls:
                yield min(round(BIN_RATIO**number, 3), self.slowest), calls

    def _cover(self, first: int, end: int) -> None:
        if not self.counts:
            self.first = first
        if first < self.first:
            self.counts[:0], self.first = [0] * (self.first - first), first
        self.counts += [0] * (end - self.first - len(self.counts))
