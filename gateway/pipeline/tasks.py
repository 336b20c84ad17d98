"""Gives each task an id of the gateway's own, which only its principal can use."""

import secrets
from collections.abc import AsyncIterator
from datetime import UTC, datetime

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.policy.plan import Subject
from gateway.protocol.call import Caller, Result
from gateway.protocol.errors import INVALID_PARAMS, RpcError, quoted
from gateway.protocol.fields import Fields, encode, fields_of, raw, read
from gateway.store.contract import Delete, Put, Store, Write, time_rank
from gateway.store.table import Table

# A server may extend a task's TTL, so its id outlives a short one.
LIFE_SECONDS = (86400.0, 30 * 86400.0)
FINISHED_LIFE_SECONDS = 3600.0
PAGE_SIZE = 50
ID_PREFIX = "task_"

_TABLE = "tasks"


class TaskRecord(Struct, frozen=True, kw_only=True):
    principal: str
    endpoint: str | None = field(name="scope")  # its name
    # Of the call that made it. They lead back to the same session or process.
    version: str
    capabilities: Raw
    session: str | None
    boxed: bool
    upstream: str | None = None
    upstream_id: Raw = Raw(b"null")
    subject: Subject | None = None  # the tool that made it; a task from an earlier release has none
    final: Fields | None = None  # its state, if that is settled here and the upstream is not asked
    labels: tuple[str, ...] = ()  # that the result in that gives


class RunningTask(Struct, frozen=True):
    """A task that has not been seen to end, and whose work it is."""

    id: str
    principal: Principal
    endpoint: str | None = field(name="scope")  # its name


class TaskStore:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._running = Table(store, "running-tasks", RunningTask)
        self._clock = clock

    async def adopt(self, caller: Caller, subject: Subject, created: Result) -> Result:
        shortest, longest = LIFE_SECONDS
        life = min(max((read(created.fields.get("ttlMs"), float) or 0) / 1000, shortest), longest)
        task = replace(
            _new(caller, created),
            upstream=subject.upstream,
            subject=subject,
            upstream_id=created.fields.get("taskId", raw(None)),
        )
        task_id, expires = _new_id(), self._clock.now() + life
        running = encode(RunningTask(task_id, caller.principal, caller.endpoint.name))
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
        await self._save(
            task_id, replace(_new(caller, result), final=state, labels=result.labels), FINISHED_LIFE_SECONDS
        )
        return state | fields_of(taskId=task_id)

    async def settle(self, caller: Caller, task_id: str, state: Fields) -> None:
        """Fix a task's state, whatever its server says later."""
        if not task_id.startswith(ID_PREFIX):  # a decision keeps its own
            return
        task = await self.load(caller, task_id)
        await self._save(task_id, replace(task, final=state), FINISHED_LIFE_SECONDS)

    def running(self) -> AsyncIterator[RunningTask]:
        return self._running.every("all")

    async def mark_ended(self, task_id: str) -> None:
        await self._store.commit([Delete(self._running.name, task_id)])

    async def owned(self, caller: Caller, after: str | None) -> tuple[list[str], str | None]:
        index = _index(caller.principal.id, caller.endpoint.name)
        page = await self._store.scan(_TABLE, index, limit=PAGE_SIZE, after=after, descending=True)
        return [record.key for record in page.records], page.cursor

    async def _save(self, task_id: str, task: TaskRecord, life: float, *more: Write) -> None:
        now = self._clock.now()
        indexes = {_index(task.principal, task.endpoint): time_rank(now)}
        await self._store.commit(
            [Put(_TABLE, task_id, encode(task), expires=now + life, indexes=indexes), *more]
        )

    async def load(self, caller: Caller, task_id: str) -> TaskRecord:
        record = await self._store.get(_TABLE, task_id) if task_id.isidentifier() else None
        task = msgspec.json.decode(record.value, type=TaskRecord) if record else None
        if task is None or (task.principal, task.endpoint) != (caller.principal.id, caller.endpoint.name):
            raise unknown_task(task_id)
        return task


def _new_id() -> str:
    return ID_PREFIX + secrets.token_hex(16)


def _new(caller: Caller, result: Result) -> TaskRecord:
    return TaskRecord(
        principal=caller.principal.id,
        endpoint=caller.endpoint.name,
        version=caller.version,
        capabilities=caller.capabilities.declared,
        session=caller.session,
        boxed=result.boxed,
    )


def _index(principal: str, endpoint: str | None) -> str:
    return f"owner:{endpoint or ''}:{principal}"


def unknown_task(task_id: str) -> RpcError:
    return RpcError(INVALID_PARAMS, f"Unknown or expired task: {quoted(task_id)}")
