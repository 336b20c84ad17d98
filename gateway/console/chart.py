"""Lays out calls over time as stacked bars, in percent of the chart's height."""

from datetime import datetime

from msgspec import Struct

from gateway.activity.summary import Summary


class Segment(Struct):
    outcome: str
    calls: int
    top: float
    height: float


class Chart(Struct):
    bars: list[tuple[datetime, list[Segment]]]
    scale: int  # the number of calls at the top


def chart_of(summary: Summary) -> Chart:
    most = max((sum(bucket.calls.values()) for bucket in summary.buckets), default=0)
    scale = next(n * 10**power for power in range(12) for n in (2, 4, 6, 10) if n * 10**power >= most)
    bars = []
    for bucket in summary.buckets:
        top, segments = 100.0, []
        for outcome in summary.calls:
            if calls := bucket.calls.get(outcome):
                height = max(100 * calls / scale, 1.0)  # one failure among thousands still shows
                segments.append(Segment(outcome, calls, round(top := top - height, 2), round(height, 2)))
        bars.append((bucket.start, segments))
    return Chart(bars, scale)
