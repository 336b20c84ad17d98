"""How long a server asks to be left alone (RFC 9110, 10.2.3)."""

from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

MAX_SECONDS = 86400.0


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    text = headers.get("Retry-After", "")
    try:
        seconds = mktime_tz(date) - now if (date := parsedate_tz(text)) else float(text)
    except (ValueError, OverflowError):
        return None
    return min(seconds, MAX_SECONDS) if seconds > 0 else None
