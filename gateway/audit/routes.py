"""`/v1/audit`."""

from typing import Annotated

from msgspec import Meta

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import OVERSEERS, Route
from gateway.api.times import moment_in
from gateway.audit.log import AuditLog, AuditRecord
from gateway.base.clock import Clock
from gateway.base.principal import Principal

_LATEST = 2.0**36  # the last time whose rank is as long as today's


class AuditQuery(PageQuery):
    actor: Annotated[str, Meta(max_length=1000, pattern=r"^[^\0]*$")] | None = None
    action: Annotated[
        Annotated[str, Meta(max_length=100, pattern=r"^[^\0]*$")] | None,
        Meta(description="Such as `key.created`, or `key.*` for all of that kind."),
    ] = None
    since: str | None = None
    until: str | None = None


def audit_routes(audit: AuditLog, clock: Clock) -> list[Route]:
    async def list_audit(caller: Principal, query: AuditQuery) -> Listed[AuditRecord]:
        """Who changed what, newest first."""
        since = moment_in("since", query.since or "0", clock.now())
        until = _LATEST if query.until is None else moment_in("until", query.until, clock.now())
        period = since, min(max(until, 0), _LATEST)
        return listed(*await audit.newest(query.actor, query.action, *period, query.limit, query.position()))

    return [Route("GET", "/v1/audit", list_audit, roles=OVERSEERS)]
