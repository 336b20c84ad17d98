"""Counts calls against `rate_limits`, in the store, so that all replicas share each count."""

import hashlib
import math
from collections.abc import Sequence

from gateway.clock import Clock
from gateway.policy.model import RateLimit
from gateway.principal import Principal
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
            name = hashlib.sha256(encode((limit.tools, float(limit.per), principal.id))).hexdigest()[:32]
            if name not in counts:
                counts[name] = await self._store.increment(
                    f"rate:{name}", expires=self._clock.now() + limit.per
                )
            if counts[name] > limit.calls:
                cause = f"The limit of {limit.calls} calls in {limit.per:g} s for this tool is reached"
                raise Refusal("rate_limited", cause, retry_after=math.ceil(limit.per))
