"""The statements on the layout of schema.sql. Where one needs the time, that is $1."""

from gateway.store.contract import READ_BYTES

SLICE = 500  # the most rows that one statement removes, or reads for a dump


def up_to_read_bytes(query: str, order: str) -> str:
    """Of a query that has a column `value`, which is measured without being read. `found` counts all rows."""
    earlier = f"sum(length(value)) OVER (ORDER BY {order} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    measured = f"SELECT *, count(*) OVER () AS found, coalesce({earlier}, 0) AS earlier FROM ({query}) chosen"
    return f"SELECT * FROM ({measured}) measured WHERE earlier < {READ_BYTES} ORDER BY {order}"


_LIVE = "(expires IS NULL OR expires > $1)"
_RECORD = f"SELECT key, value, version, expires FROM records WHERE tbl = $2 AND {_LIVE}"
_ENTRY = "SELECT position, time, value FROM entries WHERE log = $1"


def _scan(beyond: str, order: str) -> str:
    query = f"""SELECT record.*, rank, place FROM ranks, LATERAL ({_RECORD} AND id = ranks.id OFFSET 0) record
        WHERE tbl = $2 AND name = $3 AND place {beyond} $4 ORDER BY {order} LIMIT $5"""
    return up_to_read_bytes(query, order)


def _read(order: str, *, by_tag: bool) -> str:
    chosen = f"AND position > $2 AND position <= $3 ORDER BY {order} LIMIT $4"
    tagged = f"""SELECT entry.* FROM (SELECT position FROM tags WHERE log = $1 AND tag = $5 {chosen}) tagged,
        LATERAL ({_ENTRY} AND position = tagged.position OFFSET 0) entry"""
    return up_to_read_bytes(tagged if by_tag else f"{_ENTRY} {chosen}", order)


# OFFSET keeps the planner from joining in any other way than by one look-up for each row.
GET = f"{_RECORD} AND id = $3"
GET_MANY = up_to_read_bytes(
    f"""SELECT record.*, number FROM unnest($3::bytea[]) WITH ORDINALITY AS keys (wanted, number)
    LEFT JOIN LATERAL ({_RECORD} AND id = wanted OFFSET 0) record ON true""",
    "number",
)
# By whether it is descending.
SCAN = {False: _scan(">", "place"), True: _scan("<", "place DESC")}
READ = {False: _read("position", by_tag=False), True: _read("position DESC", by_tag=False)}
READ_TAG = {False: _read("position", by_tag=True), True: _read("position DESC", by_tag=True)}
READ_AT = up_to_read_bytes(
    f"""SELECT entry.*, number FROM unnest($2::bigint[]) WITH ORDINALITY AS positions (wanted, number)
    LEFT JOIN LATERAL ({_ENTRY} AND position = wanted OFFSET 0) entry ON true""",
    "number",
)
# Less those that have expired since the last sweep.
COUNT = """SELECT coalesce((SELECT size FROM sizes WHERE tbl = $2 AND name = $3), 0) - count(*)
    FROM (SELECT tbl, id FROM records WHERE expires <= $1 OFFSET 0) expired
    WHERE tbl = $2 AND $3 IN (SELECT name FROM ranks WHERE tbl = $2 AND id = expired.id OFFSET 0)"""
CLAIM = """WITH chosen AS MATERIALIZED (
        SELECT id, key, due FROM jobs WHERE queue = $2 AND due <= $1 ORDER BY due, id LIMIT $3
        FOR UPDATE SKIP LOCKED),
    leased AS (UPDATE jobs SET due = $4 WHERE id = ANY (array(SELECT id FROM chosen)))
    SELECT key FROM chosen ORDER BY due, id"""
_OLDEST = up_to_read_bytes(f"{_ENTRY} AND position > $3 ORDER BY position LIMIT {SLICE}", "position")
_IS_OLD = "log = $1 AND position > $3 AND position <= (SELECT last FROM bounds)"
TRIM = f"""WITH bounds AS MATERIALIZED (
        SELECT bool_and(time < $2) AS has_more,
            coalesce(min(position) FILTER (WHERE time >= $2) - 1, max(position)) AS last
        FROM ({_OLDEST}) oldest),
    removed AS (DELETE FROM entries WHERE {_IS_OLD}), untagged AS (DELETE FROM tags WHERE {_IS_OLD})
    SELECT has_more, last FROM bounds"""
COUNTER = f"SELECT value, expires FROM counters WHERE id = $2 AND {_LIVE}"
INCREMENT = """INSERT INTO counters AS counter VALUES ($2, $3, $4, $5) ON CONFLICT (id) DO UPDATE SET
    value = CASE WHEN counter.expires <= $1 THEN $4 ELSE counter.value + $4 END,
    expires = CASE WHEN counter.expires <= $1 THEN $5 ELSE counter.expires END RETURNING value"""
_EXPIRED = f"SELECT * FROM records WHERE expires <= $1 ORDER BY expires LIMIT {SLICE}"
EXPIRED = f"SELECT tbl, key FROM ({up_to_read_bytes(_EXPIRED, 'expires')}) expired"
SWEEP_COUNTERS = f"""DELETE FROM counters WHERE id = ANY (array(
    SELECT id FROM counters WHERE expires <= $1 LIMIT {SLICE} FOR UPDATE SKIP LOCKED)) RETURNING true"""
SWEEP_SERIALS = "DELETE FROM serials WHERE used < now() - interval '7 days'"
REVISIONS_AND_RECORD = """SELECT pg_postmaster_start_time(), revisions,
    (SELECT value FROM records WHERE tbl = $1 AND id = $2) FROM revisions"""
