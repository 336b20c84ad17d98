"""A tool that the gateway itself provides, declared as a typed function."""

import textwrap
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from gateway.activity.recorder import CallRecord
from gateway.base.errors import InvalidRequest, RequestError
from gateway.base.principal import ANONYMOUS, Principal
from gateway.policy.plan import Plan, Subject
from gateway.policy.rulebook import Rulebook
from gateway.protocol.call import Call, Caller, Result
from gateway.protocol.endpoint import MAIN_ENDPOINT, Endpoint
from gateway.protocol.fields import encode, fields_of, opened, raw, without
from gateway.protocol.tools import Hints, schema_of
from gateway.store.contract import Write

READS = Hints(read_only=True, destructive=False, idempotent=True, open_world=False)
ADDS = Hints(destructive=False, open_world=False)
DESTROYS = Hints(idempotent=True, open_world=False)
MAX_BRIEF_ADDENDUM = 800  # characters

T = TypeVar("T")


class ActionRoute(msgspec.Struct, frozen=True):
    """Where a proposed action would go."""

    action: str
    handler_id: str
    destination: str  # a fingerprint of the handler's address


class Uncommitted(msgspec.Struct, Generic[T], frozen=True):
    """A tool's answer, which is true once the writes are committed. The pipeline does that, so that
    an approved call's effect can share one commit with its decision."""

    value: T
    writes: Sequence[Write]


class BuiltinTool:
    """Its handler takes the call, its typed arguments and its record. It returns a struct, which becomes
    the structured result, an Uncommitted one, or a Result of its own.
    A RequestError is reported to the model."""

    def __init__(
        self,
        name: str,
        handler: Callable[[Call, Any, CallRecord], Awaitable[Any]],
        hints: Hints,
        *,
        admits: Callable[[Caller], bool] | None = None,  # who may call it, if not everyone with a credential
        listed: Callable[[Caller], bool] | None = None,  # which of those are shown it
        addendum: Callable[[Caller], str] | None = None,  # to its description
        alias: str | None = None,
        governed: bool = True,  # if not, it is outside the rules, and at every upstream's endpoint too
        recorded: tuple[str, ...] | None = None,  # the only arguments that activity keeps by default
        for_search: bool = False,  # it is only at toolsets that search, and open to all who may use those
        proposes: Callable[[Call, Any], Awaitable[ActionRoute]] | None = None,
    ) -> None:
        self.name = name
        self.subject = Subject("tools", name, name.partition("__")[0], hints)
        self._listed = listed
        self._unruled = Plan.allowing(self.subject)
        self.alias = alias
        self.governed = governed
        self.recorded = recorded
        self.for_search = for_search
        self._addendum = addendum
        self.personal = governed and bool(admits or listed)  # whether a list with it differs by caller
        self._admits = admits
        self._proposes = proposes
        self._handler = handler
        self._description = " ".join((handler.__doc__ or "").split())
        _, self._takes, _, gives = get_type_hints(handler).values()
        gives = get_args(gives)[0] if get_origin(gives) is Uncommitted else gives
        self.definition = raw(
            fields_of(
                name=name,
                description=self._description,
                inputSchema=schema_of(self._takes),
                outputSchema=None if gives is Result else schema_of(gives),
                annotations=hints.as_annotations(),
            )
        )
        self._brief = raw(without(opened(self.definition), "outputSchema"))

    def plan(self, rulebook: Rulebook, principal: Principal) -> Plan:
        return rulebook.plan(self.subject, principal) if self.governed else self._unruled

    def is_served_at(self, endpoint: Endpoint) -> bool:
        if not self.governed:
            return endpoint.searches or not self.for_search
        return endpoint.builtins and endpoint.has_tool(self.subject.upstream, self.name)

    def is_open_to(self, caller: Caller) -> bool:
        is_known = self.for_search or caller.principal.id != ANONYMOUS.id
        admitted = is_known and (self._admits is None or self._admits(caller))
        return admitted and self.is_served_at(caller.endpoint)

    def is_listed(self, caller: Caller, rulebook: Rulebook) -> bool:
        usable = self.plan(rulebook, caller.principal).usable and self.is_open_to(caller)
        return usable and (self._listed is None or self._listed(caller))

    def shown_to(self, caller: Caller) -> msgspec.Raw:
        """A toolset that searches keeps its list short."""
        searches = caller.endpoint.searches
        definition = self._brief if searches else self.definition
        if self._addendum is None:
            return definition
        more = self._addendum(caller)
        more = textwrap.shorten(more, MAX_BRIEF_ADDENDUM, placeholder=" and more.") if searches else more
        return raw(opened(definition) | fields_of(description=f"{self._description} {more}"))

    async def vet(self, call: Call) -> ActionRoute | None:
        """Refuse a call that could not work, before a person is asked about it."""
        arguments = self._arguments(call)
        return await self._proposes(call, arguments) if self._proposes else None

    async def run(self, call: Call, record: CallRecord) -> Result | Uncommitted[Result]:
        try:
            value = await self._handler(call, self._arguments(call), record)
        except RequestError as error:
            return error_result(error)
        if isinstance(value, Uncommitted):
            return Uncommitted(structured_result(value.value), value.writes)
        return value if isinstance(value, Result) else structured_result(value)

    def _arguments(self, call: Call) -> Any:
        try:
            return msgspec.json.decode(call.arguments, type=self._takes)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"The arguments are invalid: {str(error)[:300]}") from None


class BuiltinTools:
    def __init__(self, tools: Sequence[BuiltinTool]) -> None:
        self.all = tuple(tools)
        self._by_name = {name: tool for tool in tools for name in (tool.name, tool.alias) if name}

    def served_at(self, endpoint: Endpoint) -> list[BuiltinTool]:
        return [tool for tool in self.all if tool.is_served_at(endpoint)]

    def has(self, name: str) -> bool:
        """At /mcp."""
        return name in self._by_name and self._by_name[name].is_served_at(MAIN_ENDPOINT)

    def find(self, caller: Caller, name: str) -> BuiltinTool | None:
        tool = self._by_name.get(name)
        return tool if tool is not None and tool.is_open_to(caller) else None


def structured_result(value: Any) -> Result:
    text = encode(value)
    return Result(
        fields_of(content=[{"type": "text", "text": text.decode()}], structuredContent=msgspec.Raw(text))
    )


def error_result(error: RequestError) -> Result:
    return Result(fields_of(content=[{"type": "text", "text": str(error)}], isError=True))
