"""Date arithmetic, which models get wrong. It speaks only the legacy revisions."""

from datetime import date, datetime, timedelta
from typing import Annotated
from zoneinfo import ZoneInfo

from msgspec import Meta, Struct

from gateway.demo.server import DemoServer

SERVER = DemoServer("calendar", "legacy", "Use these tools for today's date and for date arithmetic.")
SATURDAY = 5


class TimeZoneQuery(Struct):
    timezone: Annotated[str, Meta(description="An IANA name, such as Europe/Paris.")] = "UTC"


class Moment(Struct):
    time: str
    weekday: str


class Shift(Struct):
    start: date
    days: Annotated[int, Meta(ge=-10_000, le=10_000, description="Negative to count backwards.")]


class Day(Struct):
    day: date
    weekday: str


@SERVER.tool(read_only=True)
def now(place: TimeZoneQuery) -> Moment:
    """The current date and time in a time zone."""
    try:
        moment = datetime.now(ZoneInfo(place.timezone))
    except (KeyError, OSError):
        raise ValueError("Unknown time zone; use an IANA name, such as Europe/Paris") from None
    return Moment(moment.isoformat(timespec="seconds"), f"{moment:%A}")


@SERVER.tool(read_only=True)
def add_business_days(shift: Shift) -> Day:
    """The date so many working days (Monday to Friday) from a start date."""
    day, left = shift.start, abs(shift.days)
    while left:
        day += timedelta(days=1 if shift.days > 0 else -1)
        left -= day.weekday() < SATURDAY
    return Day(day, f"{day:%A}")
