"""`tools__call`, which is taken for the call that it names before anything else sees it."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from gateway.activity.recorder import CallRecord
from gateway.base.errors import InvalidRequest
from gateway.catalog.builtin import BuiltinTool
from gateway.protocol.call import Call, Result
from gateway.protocol.fields import is_object, opened, raw, read, without
from gateway.protocol.tools import Hints

CALL = "tools__call"


class NamedCall(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(description="As tools__search gave it.")]
    arguments: Annotated[dict[str, Any], Meta(description="As its inputSchema describes them.")] = {}


async def _refuse(call: Call, named: NamedCall, record: CallRecord) -> Result:
    """Call a tool that tools__search has found, and get its result."""
    raise InvalidRequest(f"{CALL} cannot call itself. Give the name of a tool that tools__search has found")


# It is itself reached only by a call that `unwrapped` leaves alone, to say what is wrong with that.
CALL_TOOL = BuiltinTool(CALL, _refuse, Hints(), governed=False, for_search=True, recorded=("name",))


def unwrapped(call: Call) -> Call:
    if not call.caller.endpoint.searches or read(call.params.get("name"), str) != CALL:
        return call
    named = {key: value for key, value in opened(call.arguments).items() if value != raw(None)}
    is_valid = not without(named, "name", "arguments") and is_object(named.get("arguments", raw({})))
    if not is_valid or read(named.get("name"), str) in (None, CALL):
        return call
    # Its client could not know which arguments to repeat in headers. The gateway adds those for the server.
    return replace(call, params=without(call.params, "arguments") | named, mirrored=None, was_wrapped=True)
