"""A tool that the gateway itself provides, declared as a typed function."""

from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

import msgspec

from gateway.activity.recorder import Trail
from gateway.api.routes import ApiError, invalid
from gateway.base.principal import ANONYMOUS
from gateway.policy.rulebook import Subject
from gateway.protocol.call import Call, Caller, Result
from gateway.protocol.fields import encode, fields_of, opened, raw
from gateway.protocol.tools import Hints, schema_of

READS = Hints(read_only=True, destructive=False, idempotent=True, open_world=False)
ADDS = Hints(destructive=False, open_world=False)
DESTROYS = Hints(idempotent=True, open_world=False)


class ActionRoute(msgspec.Struct, frozen=True):
    """Where a proposed action would go."""

    action: str
    handler_id: str
    destination: str  # a fingerprint of the handler's address


class BuiltinTool:
    """Its handler takes the call, its typed arguments and its trail. It returns a struct, which becomes
    the structured result, or a Result of its own. An ApiError is reported to the model."""

    def __init__(
        self,
        name: str,
        handler: Callable[[Call, Any, Trail], Awaitable[Any]],
        hints: Hints,
        *,
        admits: Callable[[Caller], bool] | None = None,  # who may call it, if not everyone with a credential
        listed: Callable[[Caller], bool] | None = None,  # which of those are shown it
        addendum: Callable[[Caller], str] | None = None,  # to its description
        alias: str | None = None,
        governed: bool = True,  # if not, it is outside the rules, and at every upstream's endpoint too
        recorded: tuple[str, ...] | None = None,  # the only arguments that activity keeps by default
        proposes: Callable[[Call, Any], Awaitable[ActionRoute]] | None = None,
    ) -> None:
        self.name = name
        self.subject = Subject("tools", name, name.partition("__")[0], hints)
        self.listed = listed
        self.alias = alias
        self.governed = governed
        self.recorded = recorded
        self._addendum = addendum
        self.personal = governed and bool(admits or listed)  # whether a list with it differs by caller
        self._admits = admits
        self._proposes = proposes
        self._handler = handler
        self._description = " ".join((handler.__doc__ or "").split())
        _, self._takes, _, gives = get_type_hints(handler).values()
        self.definition = raw(
            fields_of(
                name=name,
                description=self._description,
                inputSchema=schema_of(self._takes),
                outputSchema=None if gives is Result else schema_of(gives),
                annotations=hints.as_annotations(),
            )
        )

    def open_to(self, caller: Caller) -> bool:
        here = caller.scope is None or not self.governed
        return here and caller.principal.id != ANONYMOUS.id and (self._admits is None or self._admits(caller))

    def shown_to(self, caller: Caller) -> msgspec.Raw:
        if self._addendum is None:
            return self.definition
        return raw(
            opened(self.definition) | fields_of(description=f"{self._description} {self._addendum(caller)}")
        )

    async def vet(self, call: Call) -> ActionRoute | None:
        """Refuse a call that could not work, before a person is asked about it."""
        arguments = self._arguments(call)
        return await self._proposes(call, arguments) if self._proposes else None

    async def run(self, call: Call, trail: Trail) -> Result:
        try:
            value = await self._handler(call, self._arguments(call), trail)
        except ApiError as error:
            return error_result(error)
        return value if isinstance(value, Result) else structured_result(value)

    def _arguments(self, call: Call) -> Any:
        try:
            return msgspec.json.decode(call.arguments, type=self._takes)
        except (ValueError, RecursionError) as error:
            raise invalid(f"The arguments are invalid: {str(error)[:300]}") from None


def structured_result(value: Any) -> Result:
    text = encode(value)
    return Result(
        fields_of(content=[{"type": "text", "text": text.decode()}], structuredContent=msgspec.Raw(text))
    )


def error_result(error: ApiError) -> Result:
    return Result(fields_of(content=[{"type": "text", "text": str(error)}], isError=True))
