"""Which tools have been called, as far back as activity is kept."""

from typing import get_args

from gateway.activity.events import Outcome
from gateway.activity.filters import Filter
from gateway.activity.index import ActivityIndex
from gateway.activity.periods import PeriodKey

_ANY = Filter(outcomes=frozenset(get_args(Outcome)))


async def called_tools(index: ActivityIndex) -> set[str]:
    """It reads one total for each day, unless a day has more tools than a total can name."""
    await index.try_catch_up()
    called: set[str] = set()
    level = list((await index.progress()).roots(_ANY))
    while level:
        below: list[PeriodKey] = []
        async for place, period in index.periods(level):
            called.update(
                series.tool for series in (*period.samples, *period.totals) if series.tool and series.upstream
            )
            unnamed = {
                series: total
                for series, total in period.totals.items()
                if series.any_tool and series.upstream
            }
            below += period.parts_with(place, unnamed)
        level = below
    return called
