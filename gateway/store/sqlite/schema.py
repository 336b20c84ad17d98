"""Opens a SQLite file as a gateway store: creates the tables, or checks their format."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import structlog

from gateway.store.contract import StoreError
from gateway.store.formats import latest_format, require_readable

log = structlog.get_logger()

OLDEST_SQLITE = (3, 24)
BUSY_SECONDS = 5.0
MIGRATION_BUSY_SECONDS = 3600  # another process may be rewriting the whole file
MAX_IDLE_WAL_BYTES = 16 << 20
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
LAYOUT_CHANGES: dict[int, tuple[str, ...]] = {
    2: (
        """CREATE TABLE sizes (
            tbl TEXT, name TEXT, size INTEGER NOT NULL, PRIMARY KEY (tbl, name)) WITHOUT ROWID""",
        "INSERT INTO sizes SELECT tbl, name, count(*) FROM ranks GROUP BY tbl, name",
        """CREATE TRIGGER count_in AFTER INSERT ON ranks BEGIN
            INSERT INTO sizes VALUES (new.tbl, new.name, 1)
                ON CONFLICT (tbl, name) DO UPDATE SET size = size + 1; END""",
        """CREATE TRIGGER count_out AFTER DELETE ON ranks BEGIN
            UPDATE sizes SET size = size - 1 WHERE tbl = old.tbl AND name = old.name;
            DELETE FROM sizes WHERE tbl = old.tbl AND name = old.name AND size = 0; END""",
    ),
}


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, cached_statements=256)
    db.execute("PRAGMA secure_delete = ON")  # an erased memory must not linger in a free page
    db.execute(f"PRAGMA journal_size_limit = {MAX_IDLE_WAL_BYTES}")
    return db


def prepare(path: Path) -> None:
    _require_usable_library()
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # it holds the sealing secret and calls' arguments
    with closing(connect(path)) as db:
        if _is_empty(db):
            _create(db)
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise StoreError(f"{path} is another program's database; point `store` at a new file")
        require_readable(db.execute("PRAGMA user_version").fetchone()[0], str(path))
        db.execute("PRAGMA journal_mode = WAL")


def raise_format(path: Path, number: int) -> None:
    with closing(connect(path)) as db:
        db.execute(f"PRAGMA busy_timeout = {MIGRATION_BUSY_SECONDS * 1000}")
        _let_shrink(db)
        with db:
            db.execute("BEGIN IMMEDIATE")
            if db.execute("PRAGMA user_version").fetchone()[0] < number:
                _change_layout(db, number)


def _require_usable_library() -> None:
    with closing(sqlite3.connect(":memory:")) as db, suppress(sqlite3.OperationalError):
        if sqlite3.sqlite_version_info >= OLDEST_SQLITE and db.execute("SELECT json_array()"):
            return
    raise StoreError(
        f"Python here has SQLite {sqlite3.sqlite_version}, and the gateway needs "
        f"{'.'.join(map(str, OLDEST_SQLITE))} or later, with its JSON functions"
    )


def _is_empty(db: sqlite3.Connection) -> bool:
    return not db.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()


def _create(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    with db:
        db.execute("BEGIN IMMEDIATE")
        if _is_empty(db):  # still, now that no other process can write
            for statement in _TABLES:
                db.execute(statement)
            for number in range(1, latest_format() + 1):
                _change_layout(db, number)


def _let_shrink(db: sqlite3.Connection) -> None:
    """A file of format 1 has to be rewritten once before it can give space back."""
    if not db.execute("PRAGMA auto_vacuum").fetchone()[0]:
        try:
            db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        except sqlite3.OperationalError as error:
            log.warning("the store's file could not be rewritten, so it will never shrink", reason=str(error))


def _change_layout(db: sqlite3.Connection, number: int) -> None:
    for statement in LAYOUT_CHANGES.get(number, ()):
        db.execute(statement)
    db.execute(f"PRAGMA user_version = {number}")
