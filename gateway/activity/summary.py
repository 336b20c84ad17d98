"""Calls by outcome over time, and latency by tool."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import get_args

import msgspec
from msgspec import Struct

from gateway.activity.events import Outcome
from gateway.store.contract import LogEntry

MAX_EVENTS = 50_000
MAX_BUCKETS = 60
MAX_TOOLS = 20
_STEPS = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)


class Bucket(Struct):
    start: datetime
    outcomes: dict[Outcome, int]


class Latency(Struct):
    tool: str
    calls: int
    median_ms: float
    p95_ms: float
    max_ms: float


class Summary(Struct):
    events: int
    complete: bool  # if not, there were more, and this covers the newest
    outcomes: dict[Outcome, int]
    bucket_seconds: int
    buckets: list[Bucket]
    latency: list[Latency]  # of the busiest tools


class _Counted(Struct, gc=False):
    tool: str | None
    outcome: Outcome
    duration_ms: float
    decision_id: str | None = None


_decode = msgspec.json.Decoder(_Counted).decode


class Tally:
    def __init__(self) -> None:
        self.times: list[tuple[float, Outcome]] = []
        self._durations: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, entries: Sequence[LogEntry]) -> None:
        for entry in entries:
            event = _decode(entry.value)
            self.times.append((entry.time, event.outcome))
            # A held call's time is a person's, and a refused one's says nothing about its tool.
            if event.tool and event.outcome in ("ok", "tool_error") and event.decision_id is None:
                self._durations[event.tool].append(event.duration_ms)

    def summary(self, since: float, now: float, *, complete: bool) -> Summary:
        times = [time for time, _ in self.times]
        end = max([now, *times])
        start = min(since if complete else min(times), end)
        least = (end - start) / MAX_BUCKETS
        step = next((step for step in _STEPS if step >= least), 86400 * math.ceil(least / 86400))
        counts = {number: Counter[Outcome]() for number in range(int(start // step), int(end // step) + 1)}
        for time, outcome in self.times:
            counts[int(time // step)][outcome] += 1
        totals = Counter(outcome for _, outcome in self.times)
        busiest = sorted(self._durations.items(), key=lambda item: (-len(item[1]), item[0]))[:MAX_TOOLS]
        return Summary(
            len(times),
            complete,
            {outcome: totals[outcome] for outcome in get_args(Outcome) if totals[outcome]},
            step,
            [Bucket(datetime.fromtimestamp(n * step, UTC), dict(found)) for n, found in counts.items()],
            [_latency(tool, sorted(durations)) for tool, durations in busiest],
        )


def _latency(tool: str, ordered: list[float]) -> Latency:
    median, p95 = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.95))
    return Latency(tool, len(ordered), median, p95, ordered[-1])
