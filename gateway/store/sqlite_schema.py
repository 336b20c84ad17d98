"""Opens a SQLite file as a gateway store: creates the tables, or checks their format."""

import sqlite3
from pathlib import Path

from gateway.store.contract import StoreError
from gateway.store.formats import latest_format, require_readable

BUSY_SECONDS = 5.0
_APPLICATION_ID = 0x4D435047  # "MCPG"

_TABLES = (
    """CREATE TABLE records (
        tbl TEXT, key TEXT, version TEXT NOT NULL, expires REAL, value BLOB NOT NULL,
        PRIMARY KEY (tbl, key))""",
    "CREATE INDEX records_by_expiry ON records (expires) WHERE expires IS NOT NULL",
    """CREATE TABLE ranks (
        tbl TEXT, name TEXT, rank TEXT, key TEXT, PRIMARY KEY (tbl, name, rank, key)) WITHOUT ROWID""",
    "CREATE INDEX ranks_by_record ON ranks (tbl, key)",
    """CREATE TRIGGER unrank AFTER DELETE ON records BEGIN
        DELETE FROM ranks WHERE tbl = old.tbl AND key = old.key; END""",
    "CREATE TABLE jobs (queue TEXT, key TEXT, due REAL NOT NULL, PRIMARY KEY (queue, key)) WITHOUT ROWID",
    "CREATE INDEX jobs_by_due ON jobs (queue, due)",
    """CREATE TABLE entries (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        log TEXT NOT NULL, time REAL NOT NULL, tags TEXT NOT NULL, value BLOB NOT NULL)""",
    "CREATE INDEX entries_by_time ON entries (log, time)",
    """CREATE TABLE tags (
        log TEXT, tag TEXT, position INTEGER, PRIMARY KEY (log, tag, position)) WITHOUT ROWID""",
    """CREATE TRIGGER tag AFTER INSERT ON entries BEGIN
        INSERT OR IGNORE INTO tags SELECT new.log, value, new.position FROM json_each(new.tags); END""",
    """CREATE TRIGGER untag AFTER DELETE ON entries BEGIN
        DELETE FROM tags WHERE log = old.log AND position = old.position
            AND tag IN (SELECT value FROM json_each(old.tags)); END""",
    "CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL, expires REAL) WITHOUT ROWID",
    """CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        sender TEXT NOT NULL, channel TEXT NOT NULL, time REAL NOT NULL, body BLOB NOT NULL)""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
)
# The statements that lead from the layout before to each later format's, where it differs.
LAYOUT_CHANGES: dict[int, tuple[str, ...]] = {}


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, cached_statements=256)
    db.execute("PRAGMA secure_delete = ON")  # an erased memory must not linger in a free page
    return db


def prepare(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # it holds the sealing secret and calls' arguments
    db = connect(path)
    try:
        with db:
            db.execute("BEGIN IMMEDIATE")
            (application,) = db.execute("PRAGMA application_id").fetchone()
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                for statement in _TABLES:
                    db.execute(statement)
                for number in range(1, latest_format() + 1):
                    _change_layout(db, number)
            elif application != _APPLICATION_ID:
                raise StoreError(f"{path} is another program's database; point `store` at a new file")
            else:
                require_readable(version, str(path))
        db.execute("PRAGMA journal_mode = WAL")
    finally:
        db.close()


def raise_format(db: sqlite3.Connection, number: int) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        if db.execute("PRAGMA user_version").fetchone()[0] < number:
            _change_layout(db, number)


def _change_layout(db: sqlite3.Connection, number: int) -> None:
    for statement in LAYOUT_CHANGES.get(number, ()):
        db.execute(statement)
    db.execute(f"PRAGMA user_version = {number}")
