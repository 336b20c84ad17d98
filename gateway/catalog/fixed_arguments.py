"""Puts the arguments that an override fixes into a call."""

from msgspec.structs import replace

from gateway.catalog.target import Target
from gateway.protocol.call import Call
from gateway.protocol.errors import Refusal, quoted
from gateway.protocol.fields import fields_of, opened
from gateway.upstream.lists.overrides import parameters_of


def with_fixed_arguments(call: Call, tool: Target) -> Call:
    """Many a server takes `tenantId` for `tenant_id`, so other spellings are refused too, unless the tool
    declares them."""
    given, fixed = opened(call.arguments), tool.fixed
    taken = {_folded(name): name for name in fixed}
    if alike := {name for name in given if _folded(name) in taken}:
        for name in alike - (parameters_of(tool.entry) - fixed.keys() if tool.entry else set()):
            cause = f"The argument {quoted(taken[_folded(name)])} is set by the gateway"
            raise Refusal(
                "denied", cause, "It did not run. Leave that argument out, and do not set it another way."
            )
    return replace(call, params=call.params | fields_of(arguments=given | fixed))


def _folded(name: str) -> str:
    return name.strip().casefold().replace("_", "").replace("-", "")
