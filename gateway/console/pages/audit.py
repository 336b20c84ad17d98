"""Who changed what."""

from gateway.audit.log import AuditRecord
from gateway.base.errors import InvalidRequest
from gateway.console.names import id_for, known_principals
from gateway.console.pages.page import ConsolePage, Export, Values
from gateway.console.visit import Visit

FILTERS = ("actor", "action", "since", "until")


async def _query(visit: Visit) -> Values:
    known = await known_principals(visit) if "actor" in visit.stated else []
    return visit.given(*FILTERS) | {"actor": [id_for(each, known) for each in visit.stated.get("actor", ())]}


async def _audit(visit: Visit) -> Values:
    values: Values = {"is_filtered": bool(visit.given(*FILTERS)), "principals": await known_principals(visit)}
    try:
        return values | {"records": await visit.listed("GET /v1/audit", **await _query(visit))}
    except InvalidRequest as error:
        return values | {"refusal": error, "records": None}


_EXPORT = Export(_query, AuditRecord.__struct_fields__)
PAGES = (ConsolePage("/audit", "audit", "GET /v1/audit", _audit, title="Audit", export=_EXPORT),)
