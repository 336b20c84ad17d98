"""The logs of a SQLite store.

Each statement here gives or takes many entries in one step. A thread must win back the interpreter's lock
after every step, which under load takes longer than the step itself.
"""

import sqlite3
from binascii import unhexlify
from collections.abc import Sequence
from typing import Any

import msgspec

from gateway.store.contract import READ_BYTES, Append, LogEntry

EVERY_ENTRY = ""  # a tag that all entries have, so that one index serves every read
MAX_ROWS_PER_INSERT = 199  # before SQLite 3.32, a statement takes 999 values

_CHOSEN = "FROM json_each(?) AS chosen CROSS JOIN entries e ON position = chosen.value WHERE log = ?"


def append(db: sqlite3.Connection, appends: Sequence[Append]) -> None:
    for start in range(0, len(appends), MAX_ROWS_PER_INSERT):
        values: list[Any] = []
        for entry in appends[start : start + MAX_ROWS_PER_INSERT]:
            tags = msgspec.json.encode((EVERY_ENTRY, *entry.tags)).decode()
            values += (entry.position, entry.log, entry.time, tags, entry.value)
        rows = ",".join(["(?,?,?,?,?)"] * (len(values) // 5))
        db.execute(f"INSERT OR IGNORE INTO entries VALUES {rows}", values)


def positions_in(
    db: sqlite3.Connection, log: str, tag: str, after: int | None, limit: int, descending: bool
) -> list[int]:
    beyond, order, start = ("<", "DESC", 1 << 62) if descending else (">", "ASC", 0)
    chosen = f"SELECT position FROM tags WHERE log = ? AND tag = ? AND position {beyond} ?"
    query = f"SELECT json_group_array(position) FROM ({chosen} ORDER BY position {order} LIMIT ?)"
    (found,) = db.execute(query, (log, tag, start if after is None else after, limit)).fetchone()
    return sorted(msgspec.json.decode(found), reverse=descending)


def entries_at(db: sqlite3.Connection, log: str, positions: Sequence[int]) -> list[LogEntry | None]:
    query = f"SELECT total(length(e.value)) {_CHOSEN}"
    taken = positions if _over(db, query, log, positions)[0] < READ_BYTES else _first_few(db, log, positions)
    # An aggregate takes the rows in one order for all of its columns.
    columns = "group_concat(position), group_concat(quote(time)), group_concat(hex(e.value))"
    numbers, times, values = _over(db, f"SELECT {columns} {_CHOSEN}", log, taken)
    if numbers is None:
        return [None] * len(taken)
    chosen = list(map(int, numbers.split(",")))
    entries = map(LogEntry, chosen, map(float, times.split(",")), map(unhexlify, (values or "").split(",")))
    return list(map(dict(zip(chosen, entries, strict=True)).get, taken))


def _first_few(db: sqlite3.Connection, log: str, positions: Sequence[int]) -> list[int]:
    query = f"SELECT json_group_object(CAST(position AS TEXT), length(e.value)) {_CHOSEN}"
    sizes = msgspec.json.decode(_over(db, query, log, positions)[0], type=dict[int, int])
    taken, size = [], 0
    for position in positions:
        taken.append(position)
        if (size := size + sizes.get(position, 0)) >= READ_BYTES:
            break
    return taken


def _over(db: sqlite3.Connection, query: str, log: str, positions: Sequence[int]) -> Any:
    return db.execute(query, (msgspec.json.encode(positions).decode(), log)).fetchone()
