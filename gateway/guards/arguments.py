"""Guards what a call sends."""

from collections.abc import Sequence

from msgspec.structs import replace

from gateway.guards.inspection import Inspection
from gateway.guards.inspector import Inspector, ScanContext
from gateway.policy.guard_model import Guard
from gateway.policy.plan import Subject
from gateway.protocol.call import Call
from gateway.protocol.fields import Fields, opened, raw, without


async def guarded(
    inspector: Inspector, guards: Sequence[Guard], call: Call, subject: Subject, fixed: Fields
) -> tuple[Call, Inspection]:
    """The call as the guards leave it. `fixed` arguments are the operator's, and may well be secrets."""
    given = raw(without(opened(call.arguments), *fixed)) if fixed else call.arguments
    occasion = ScanContext("arguments", "arguments", call.caller.principal.id, subject.upstream, subject.name)
    inspection = await inspector.inspect(guards, occasion, {"arguments": given})
    if (left := inspection.fields["arguments"]) == given:
        return call, inspection
    params = call.params | {"arguments": raw(opened(left) | fixed) if fixed else left}
    # The client's headers mirror what it sent.
    return replace(call, params=params, mirrored=None, sent_arguments=call.arguments), inspection
