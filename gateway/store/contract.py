"""What every storage engine provides.

| Primitive | Serves |
|---|---|
| versioned records, with expiry and ordered indexes | keys, sessions, tasks; anything with a state |
| an atomic commit of several writes, under version checks | a state change with the work it causes |
| a due-time queue with leases | work that must happen later, once, on any process |
| an append-only log, with tags | activity; a change feed for derived indexes |
| an epoch | knowing that writes were lost |
| counters | limits shared between processes |
| publish and subscribe | waking whoever waits, on any process |

Times are Unix seconds on the store's injected clock. Names and keys are text without NUL, and
order by their UTF-8 bytes, of which the first ORDERED_BYTES count.
"""

import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Protocol

from msgspec import Struct, field

# The version of a record that does not exist, or has expired.
ABSENT = ""
# A read of many values stops after the one that brings it to this size.
READ_BYTES = 4 << 20
# Ranks and keys that agree this far may come in any order, though always in the same one.
ORDERED_BYTES = 1000
# Every engine carries a message of this size.
MESSAGE_BYTES = 1 << 20
# Starts the name of a table that is rebuilt from other data when it is empty. An export leaves it out.
DERIVED = "derived-"
# What each of `risks` goes on to say.
IF_LOST = "an approved call may then run twice, and a revoked key work again"
EPOCH = ("gateway", "epoch")  # the record that holds it, once there is one


class StoreError(Exception):
    """The store cannot be used right now. A commit that raises this may have been applied, or be shortly."""


class Conflict(Exception):
    """A version check failed, and nothing of the commit was written."""


class Record(Struct, frozen=True):
    key: str
    value: bytes
    version: str
    expires: float | None


class Page(Struct, frozen=True):
    records: list[Record]
    positions: list[str]  # of each in the index: its rank and key
    cursor: str | None  # pass as `after` for the next page; None on the last


class LogEntry(Struct, frozen=True):
    position: int  # grows with each append, and is never used twice in one epoch
    time: float
    value: bytes


class Count(Struct, frozen=True):
    value: int
    expires: float | None


class Put(Struct, frozen=True, tag=True):
    table: str
    key: str
    value: bytes
    expect: str | None = None  # the version that must be there now; None checks nothing
    expires: float | None = None
    indexes: dict[str, str] = {}  # index name: this record's rank in it; replaces its earlier entries
    # Random, so a record that is deleted and made again never repeats one.
    version: str = field(default_factory=lambda: secrets.token_hex(8))


class Delete(Struct, frozen=True, tag=True):
    table: str
    key: str
    expect: str | None = None


class Schedule(Struct, frozen=True, tag=True):
    """Add a job, or move it. A job is only a key: its state belongs in a record, whose version
    check is what stops a worker that outlived its lease."""

    queue: str
    key: str
    due: float


class Unschedule(Struct, frozen=True, tag=True):
    queue: str
    key: str


class Append(Struct, frozen=True, tag=True):
    log: str
    time: float
    value: bytes
    tags: tuple[str, ...] = ()
    position: int | None = None  # only to restore an entry; skipped if it is already there


class SetCounter(Struct, frozen=True, tag=True):
    counter: str
    value: int
    expires: float | None = None


# A full store still takes any commit that deletes. Add this to a small commit that must succeed even then.
EVEN_IF_FULL = Delete("gateway", "nothing")

Write = Put | Delete | Schedule | Unschedule | Append | SetCounter
Subscriber = Callable[[bytes], None]
Serial = tuple[str, int]  # a writer, and a number that it raises after each commit that succeeds


class Store(Protocol):
    async def get(self, table: str, key: str) -> Record | None: ...

    async def get_many(self, table: str, keys: Sequence[str]) -> list[Record | None]:
        """One for each key, up to READ_BYTES."""

    async def scan(
        self, table: str, index: str, *, limit: int, after: str | None = None, descending: bool = False
    ) -> Page:
        """The records in an index, by rank and then by key, up to READ_BYTES."""

    async def count(self, table: str, index: str) -> int:
        """Its cost does not depend on the answer."""

    async def commit(
        self, writes: Sequence[Write], *, serial: Serial | None = None, durable: bool = True
    ) -> None:
        """Apply all of the writes, in order, or none. Versions are checked before the first.

        With a `serial`, a commit that raised StoreError can be repeated and still apply only once.
        One that is not `durable`, or that only appends, may be lost in a power cut.
        """

    async def claim(self, queue: str, *, lease: float, limit: int) -> list[str]:
        """Take jobs that are due, earliest first. Each falls due again after `lease` seconds,
        unless it is moved or unscheduled by then."""

    async def next_due(self, queue: str) -> float | None: ...

    def watch_queue(self, queue: str, scheduled: Subscriber) -> Callable[[], None]:
        """Hear of each job that this process schedules, once it is committed. Call the result to stop."""

    async def read(
        self,
        log: str,
        *,
        limit: int,
        tag: str | None = None,
        after: int | None = None,
        descending: bool = False,
    ) -> list[LogEntry]:
        """Up to READ_BYTES. `after` is the last position seen.

        It has every entry whose commit has returned. No entry appears later before one that it returns,
        so a follower misses none, in whatever order the appends commit.
        """

    async def read_at(self, log: str, positions: Sequence[int]) -> list[LogEntry | None]:
        """One for each position, up to READ_BYTES."""

    async def trim(self, log: str, *, before: float) -> None:
        """Remove the entries whose time is earlier, except perhaps some appended after a later one."""

    async def increment(self, counter: str, by: int = 1, *, expires: float | None = None) -> int:
        """Add to a counter and return its value. `expires` applies when the counter is created."""

    async def counter(self, counter: str) -> Count | None: ...

    async def publish(self, channel: str, message: bytes) -> bool:
        """Deliver to current subscribers in every process, whole, at most once and in the order sent.
        It may be any bytes, up to MESSAGE_BYTES.

        False if there is no subscriber, which is also how the death of a process shows at once. One whose
        machine has gone may still count for some seconds, and one that is connecting again does not.
        """

    async def subscribe(self, channel: str, subscriber: Subscriber) -> Callable[[], None]:
        """Messages published after this returns are delivered. Call the result to stop."""

    async def sweep(self) -> None:
        """Free the space of what has expired. Expired data is invisible even before this."""

    async def format(self) -> int:
        """Covers the engine's layout and every value in it; see formats.py. A new store has the latest."""

    async def raise_format(self, number: int) -> None:
        """Change the layout to that of the next format, at once or not at all, unless that has been done."""

    def records(self, table: str) -> AsyncGenerator[Put]:
        """All of a table's, in no order. One that changes meanwhile may come as it was, or more than once."""

    def dump(self) -> AsyncGenerator[Write]:
        """The writes that make an empty store equal to this one. Each can be applied twice."""

    async def epoch(self) -> str:
        """Empty at first. It changes whenever a process finds that the store has lost writes which that
        process had made, or which were there when it last called this."""

    async def risks(self) -> list[str]:
        """Ways in which the engine is set up to lose data."""

    async def ping(self) -> None:
        """Raises StoreError unless it is ready for use."""

    async def close(self) -> None: ...


def time_rank(time: float) -> str:
    """A rank that orders records by time."""
    return f"{time:018.6f}"
