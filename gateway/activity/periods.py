"""The index of activity: for each scope and day, a tree of ever shorter periods. There is no I/O here.

A period with few events lists them. One with more has only their totals, and says which of its parts to
look in. So a summary adds up the totals of a few periods, and a list opens only those that have a match.
"""

import zlib
from collections import defaultdict
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.filters import Filter, Series
from gateway.activity.histogram import Histogram

DAY = 86400
SECONDS = (DAY, 10800, 1800, 300, 15, 1)  # of a period at each depth
MAX_LISTED = 256  # events, in any period but the shortest
# A caller can make up the names of tools. Beyond this many series, a total does not keep the name.
MAX_SERIES, MAX_SERIES_OF_NO_UPSTREAM = 5000, 500

Sample = tuple[int, float, float]  # an event's position in the log, its time, and its duration in ms
Samples = dict[Series, list[Sample]]
Positions = tuple[int, int]  # the first and the last

_TIME, _DURATION = itemgetter(1), itemgetter(2)


class NewSamples(list[Sample]):
    """Of one series, in the order of their positions. They mostly stay together on their way down the
    tree, so what each period needs to know of them is worked out once."""

    @cached_property
    def durations(self) -> Histogram:
        return Histogram.of(list(map(_DURATION, self)))

    @cached_property
    def _times(self) -> tuple[int, int]:
        times = list(map(_TIME, self))
        return int(min(times)), int(max(times))

    def by_part(self, start: int, seconds: int) -> dict[int, "NewSamples"]:
        earliest, latest = self._times
        if (first := (earliest - start) // seconds) == (latest - start) // seconds:
            return {first: self}
        parts: defaultdict[int, NewSamples] = defaultdict(NewSamples)
        for sample in self:
            parts[(int(sample[1]) - start) // seconds].append(sample)
        return parts

    def widened(self, span: Positions | None) -> Positions:
        first, last = self[0][0], self[-1][0]
        return (min(span[0], first), max(span[1], last)) if span else (first, last)


Additions = dict[Series, NewSamples]


class PeriodKey(NamedTuple):
    scope: str
    depth: int
    start: int

    @property
    def end(self) -> int:
        return self.start + SECONDS[self.depth]

    @property
    def key(self) -> str:
        return f"{self.start} {SECONDS[self.depth]} {self.scope}"

    def part(self, number: int) -> "PeriodKey":
        return PeriodKey(self.scope, self.depth + 1, self.start + number * SECONDS[self.depth + 1])

    def is_within(self, wanted: Filter) -> bool:
        return wanted.since <= self.start and self.end <= wanted.until

    def overlaps(self, wanted: Filter) -> bool:
        return wanted.since < self.end and self.start < wanted.until


class Total(Struct, array_like=True, gc=False):
    calls: int = 0
    parts: int = 0  # a bit for each part that has some
    encoded_durations: bytes = b""  # most readers have no use for them

    @property
    def durations(self) -> Histogram:
        return _decode_histogram(self.encoded_durations) if self.encoded_durations else Histogram()


class Period(Struct, array_like=True):
    samples: Samples = {}
    totals: dict[Series, Total] = {}
    parts: dict[int, Positions] = {}

    def add(self, place: PeriodKey, new: Additions) -> dict[PeriodKey, Additions]:
        """Returns what is to be added to its parts."""
        if not self.totals:
            for series, samples in new.items():
                self.samples.setdefault(series, []).extend(samples)
            if place.depth == len(SECONDS) - 1 or sum(map(len, self.samples.values())) <= MAX_LISTED:
                return {}
            new, self.samples = {series: NewSamples(own) for series, own in self.samples.items()}, {}
        passed_on: defaultdict[int, Additions] = defaultdict(dict)
        for series, samples in new.items():
            total = self._count(series, samples)
            for number, own in samples.by_part(place.start, SECONDS[place.depth + 1]).items():
                passed_on[number][series] = own
                total.parts |= 1 << number
                self.parts[number] = own.widened(self.parts.get(number))
        return {place.part(number): samples for number, samples in passed_on.items()}

    def samples_for(self, place: PeriodKey, wanted: Filter) -> list[tuple[Series, list[Sample]]]:
        found = [each for each in self.samples.items() if wanted.admits(each[0])]
        if place.is_within(wanted):
            return found
        return [
            (series, within)
            for series, samples in found
            if (within := [sample for sample in samples if wanted.since <= sample[1] < wanted.until])
        ]

    def totals_for(self, wanted: Filter) -> dict[Series, Total]:
        return {series: total for series, total in self.totals.items() if wanted.admits(series)}

    def parts_with(self, place: PeriodKey, totals: dict[Series, Total]) -> dict[PeriodKey, Positions]:
        bits = 0
        for total in totals.values():
            bits |= total.parts
        return {place.part(number): span for number, span in self.parts.items() if bits >> number & 1}

    def _count(self, series: Series, samples: NewSamples) -> Total:
        if series not in self.totals:
            if len(self.totals) >= (MAX_SERIES if series.upstream else MAX_SERIES_OF_NO_UPSTREAM):
                series = replace(series, tool=None, any_tool=True)
            self.totals.setdefault(series, Total())
        total = self.totals[series]
        total.calls += len(samples)
        if series.timed and series.tool:
            (durations := total.durations).add(samples.durations)
            total.encoded_durations = msgspec.msgpack.encode(durations)
        return total


_decode_histogram = msgspec.msgpack.Decoder(Histogram).decode
_decode = msgspec.msgpack.Decoder(Period).decode


def packed(period: Period) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(period), 1)


def unpacked(value: bytes) -> Period:
    return _decode(zlib.decompress(value))
