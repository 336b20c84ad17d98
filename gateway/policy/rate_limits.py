"""Counts calls against `rate_limits`, in the store, so that all replicas share each count."""

import hashlib
import math
from collections.abc import Sequence

from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.policy.model import RateLimit, counted_for
from gateway.protocol.call import REQUEST_STATE_SECONDS
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import encode
from gateway.store.contract import Store


class RateLimits:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def charge(
        self, limits: Sequence[RateLimit], principal: Principal, request_state: str | None
    ) -> None:
        """A window opens with the first call after the last one closed. Limits that differ only in
        `calls` share a count, so changing that number does not reset it."""
        if request_state is not None:  # the answer to a question is no new call, unless it is sent again
            used = f"rate:{hashlib.sha256(request_state.encode()).hexdigest()[:32]}"
            if await self._store.increment(used, expires=self._clock.now() + REQUEST_STATE_SECONDS) == 1:
                return
        counts: dict[str, int] = {}
        for limit in limits:
            if (name := _counter(limit, principal)) not in counts:
                counts[name] = await self._store.increment(name, expires=self._clock.now() + limit.per)
            if counts[name] > limit.calls:
                wait = await self._seconds_until_free(limits, principal)
                cause = f"The limit of {limit.calls} calls in {limit.per:g} s for this tool is reached"
                advice = f"It did not run. Wait {wait} s before you try again."
                raise Refusal("rate_limited", cause, advice, retry_after=wait)

    async def _seconds_until_free(self, limits: Sequence[RateLimit], principal: Principal) -> int:
        """Until the last of the full windows closes, so that a call made then passes every limit."""
        free_at = 0.0
        for limit in limits:
            count = await self._store.counter(_counter(limit, principal))
            if count is not None and count.value >= limit.calls:
                free_at = max(free_at, count.expires or 0)
        return max(math.ceil(free_at - self._clock.now()), 1)


def _counter(limit: RateLimit, principal: Principal) -> str:
    counted = (limit.tools, float(limit.per), counted_for(limit.by, principal))
    narrowed = () if (limit.by, limit.when) == ("principal", None) else (limit.by, limit.when)
    return f"rate:{hashlib.sha256(encode(counted + narrowed)).hexdigest()[:32]}"
