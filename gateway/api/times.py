"""Durations and moments, as callers write them."""

import re
from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta

from gateway.base.errors import InvalidRequest
from gateway.settings.document import parse_duration

Seconds = Annotated[float | str, Meta(description='Seconds, or a duration such as "30d".')]


def seconds_in(name: str, value: Seconds, *, zero: bool = False) -> float:
    if zero and value in (0, "0", "0s"):
        return 0.0
    if (seconds := parse_duration(str(value).lower())) is None:
        raise InvalidRequest(f'{name}: expected seconds, or a duration such as "30d"')
    return float(seconds)


def moment_in(name: str, text: str, now: float) -> float:
    if re.fullmatch(r"[0-9]{1,11}(\.[0-9]+)?", text):
        return float(text)
    if (ago := parse_duration(text)) is not None:
        return now - ago
    try:
        # An unescaped "+" before the offset arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:?\d\d$)", r"\1+", text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        message = (
            f"{name}: expected a time such as 2026-01-31T09:00:00Z, Unix seconds, or a duration such as 24h"
        )
        raise InvalidRequest(message) from None
