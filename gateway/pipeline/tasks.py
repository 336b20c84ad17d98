"""Gives each task an id of the gateway's own, which only its principal can use."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.approvals.decision import ID_PREFIX
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.catalog.lists import Catalog
from gateway.catalog.resources import ResourceRoutes
from gateway.protocol.call import Call, Caller, Result
from gateway.protocol.capabilities import NO_CAPABILITIES, client_capabilities
from gateway.protocol.errors import INVALID_PARAMS, Refusal, RpcError, missing_capability, quoted
from gateway.protocol.fields import Fields, encode, fields_of, raw, read, require
from gateway.protocol.tasks import TERMINAL, status_of
from gateway.protocol.versions import MODERN, TASKS_EXTENSION
from gateway.store.contract import Delete, Put, Store, StoreError, Write, time_rank
from gateway.store.sweeper import Unfinished
from gateway.store.table import Table

METHODS = frozenset({"tasks/get", "tasks/update", "tasks/cancel"})
# A server may extend a task's TTL, so its id outlives a short one.
LIFE_SECONDS = (86400.0, 30 * 86400.0)
FINISHED_LIFE_SECONDS = 3600.0
PAGE_SIZE = 50
_TABLE = "tasks"


class _Task(Struct, frozen=True):
    principal: str
    scope: str | None
    # Of the call that made it. They lead back to the same session or process.
    version: str
    capabilities: Raw
    session: str | None
    boxed: bool
    upstream: str | None = None
    upstream_id: Raw = Raw(b"null")
    final: Fields | None = None  # its state, if that is settled here and the upstream is not asked


class _Running(Struct, frozen=True):
    """A task that has not been seen to end, and whose work it is."""

    id: str
    principal: Principal
    scope: str | None


class Tasks:
    def __init__(
        self,
        catalog: Catalog,
        resources: ResourceRoutes,
        store: Store,
        clock: Clock,
        of_decision: Callable[[Call], Awaitable[Result | None]],
    ) -> None:
        self._of_decision = of_decision
        self._catalog = catalog
        self._resources = resources
        self._store = store
        self._running = Table(store, "running-tasks", _Running)
        self._clock = clock

    async def adopt(self, caller: Caller, upstream: str, created: Result) -> Result:
        shortest, longest = LIFE_SECONDS
        life = min(max((read(created.fields.get("ttlMs"), float) or 0) / 1000, shortest), longest)
        task = replace(
            _new(caller, created), upstream=upstream, upstream_id=created.fields.get("taskId", raw(None))
        )
        task_id, expires = _new_id(), self._clock.now() + life
        running = encode(_Running(task_id, caller.principal, caller.scope))
        await self._save(
            task_id, task, life, Put(self._running.name, task_id, running, None, expires, {"all": ""})
        )
        return replace(created, fields=created.fields | fields_of(taskId=task_id))

    async def finished(self, caller: Caller, result: Result) -> Fields:
        """A task that is already complete, for a caller that insists on one."""
        now = datetime.fromtimestamp(self._clock.now(), UTC)
        state = fields_of(
            status="completed",
            createdAt=now,
            lastUpdatedAt=now,
            ttlMs=int(FINISHED_LIFE_SECONDS * 1000),
            result=result.fields,
        )
        task_id = _new_id()
        await self._save(task_id, replace(_new(caller, result), final=state), FINISHED_LIFE_SECONDS)
        return state | fields_of(taskId=task_id)

    async def handle(self, call: Call) -> Result:
        if not call.caller.capabilities.tasks:
            raise missing_capability({"extensions": {TASKS_EXTENSION: {}}})
        task_id = require(call.params, "taskId", str)
        if task_id.startswith(ID_PREFIX) and (result := await self._of_decision(call)):
            return result
        task = await self._load(call.caller, task_id)
        named = fields_of(taskId=task_id)
        if task.final is not None:
            return Result(task.final | named if call.method == "tasks/get" else {}, boxed=task.boxed)
        if (upstream := self._catalog.upstreams.get(task.upstream or "")) is None:
            raise _unknown(task_id)
        await upstream.health.settled()
        capabilities = client_capabilities(task.capabilities, "modern")
        creator = replace(call.caller, version=task.version, capabilities=capabilities, session=task.session)
        result = await upstream.call(
            replace(call, caller=creator, params=call.params | {"taskId": task.upstream_id})
        )
        if status_of(result.fields) in TERMINAL:
            await self._resources.note(call.caller, upstream, result)
            with suppress(StoreError):
                await self._store.commit([Delete(self._running.name, task_id)])
        return Result(result.fields | named if "taskId" in result.fields else result.fields, boxed=task.boxed)

    async def settle(self, caller: Caller, task_id: str, state: Fields) -> None:
        """Fix a task's state, whatever its server says later."""
        if task_id.startswith(ID_PREFIX):  # a decision keeps its own
            return
        task = await self._load(caller, task_id)
        await self._save(task_id, replace(task, final=state), FINISHED_LIFE_SECONDS)

    async def cancel_all(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        unreached = False
        async for running in self._running.every("all"):
            if await is_withdrawn(running.principal):
                caller = Caller(running.principal, MODERN, NO_CAPABILITIES.with_tasks(), running.scope)
                try:
                    with suppress(RpcError):  # its server has ended or forgotten it
                        await self.handle(Call(caller, "tasks/cancel", fields_of(taskId=running.id)))
                    await self._store.commit([Delete(self._running.name, running.id)])
                except Refusal:
                    unreached = True
        if unreached:
            raise Unfinished

    async def owned(self, caller: Caller, after: str | None) -> tuple[list[str], str | None]:
        index = _index(caller.principal.id, caller.scope)
        page = await self._store.scan(_TABLE, index, limit=PAGE_SIZE, after=after, descending=True)
        return [record.key for record in page.records], page.cursor

    async def _save(self, task_id: str, task: _Task, life: float, *more: Write) -> None:
        now = self._clock.now()
        indexes = {_index(task.principal, task.scope): time_rank(now)}
        await self._store.commit(
            [Put(_TABLE, task_id, encode(task), expires=now + life, indexes=indexes), *more]
        )

    async def _load(self, caller: Caller, task_id: str) -> _Task:
        record = await self._store.get(_TABLE, task_id) if task_id.isidentifier() else None
        task = msgspec.json.decode(record.value, type=_Task) if record else None
        if task is None or (task.principal, task.scope) != (caller.principal.id, caller.scope):
            raise _unknown(task_id)
        return task


def _new_id() -> str:
    return f"task_{secrets.token_hex(16)}"


def _new(caller: Caller, result: Result) -> _Task:
    declared = caller.capabilities.declared
    return _Task(caller.principal.id, caller.scope, caller.version, declared, caller.session, result.boxed)


def _index(principal: str, scope: str | None) -> str:
    return f"owner:{scope or ''}:{principal}"


def _unknown(task_id: str) -> RpcError:
    return RpcError(INVALID_PARAMS, f"Unknown or expired task: {quoted(task_id)}")
