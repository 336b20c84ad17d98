"""Opens a SQLite file as a gateway store: creates the tables, or checks their format."""

import sqlite3
from pathlib import Path

from gateway.store.contract import FORMAT_VERSION, StoreError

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
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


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
            elif application != _APPLICATION_ID:
                raise StoreError(f"{path} is another program's database; point `store` at a new file")
            elif version != FORMAT_VERSION:
                raise StoreError(
                    f"{path} has store format {version}, and this release reads format {FORMAT_VERSION}; "
                    "upgrade the gateway"
                )
        db.execute("PRAGMA journal_mode = WAL")
    finally:
        db.close()
