"""A BM25 index in a temporary SQLite database. Use it from one thread, off the event loop.

FTS5 was rejected because its word statistics cover a whole table: the order of one user's results
would then tell what words are in another's private documents. Here they cover just the searched spaces.
"""

import hashlib
import math
import sqlite3
from collections import Counter
from collections.abc import Sequence

import msgspec
from cachetools import LRUCache

from gateway.search.document import Document, Terms
from gateway.search.terms import terms_of

MAX_QUERY_TERMS = 64
MAX_CACHED_TERMS = 10_000
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA secure_delete = ON; PRAGMA cache_size = -32768; PRAGMA temp_store = FILE;
CREATE TABLE docs (
    doc INTEGER PRIMARY KEY, space INTEGER, id TEXT, length INTEGER, counts TEXT, payload TEXT,
    UNIQUE (space, id));
CREATE TABLE postings (
    space INTEGER, term TEXT, doc INTEGER, count INTEGER, length INTEGER,
    PRIMARY KEY (space, term, doc)) WITHOUT ROWID;
CREATE TABLE spaces (space INTEGER PRIMARY KEY, docs INTEGER, length INTEGER);
CREATE TRIGGER added AFTER INSERT ON docs BEGIN
    INSERT INTO postings SELECT new.space, key, new.doc, value, new.length FROM json_each(new.counts);
    INSERT INTO spaces VALUES (new.space, 1, new.length)
        ON CONFLICT (space) DO UPDATE SET docs = docs + 1, length = length + new.length;
END;
CREATE TRIGGER removed AFTER DELETE ON docs BEGIN
    DELETE FROM postings WHERE space = old.space AND doc = old.doc
        AND term IN (SELECT key FROM json_each(old.counts));
    UPDATE spaces SET docs = docs - 1, length = length - old.length WHERE space = old.space;
END;
"""
# Equal scores are ordered by id. They are integers, so that the order of a sum cannot tell them apart.
_RANKED = """
WITH weights (term, weight) AS {once} (SELECT key, value * 1e12 FROM json_each(:weights)),
scores AS {once} (
    SELECT doc, sum(CAST(weight * count / (count + :fixed + :per_word * length) AS INTEGER)) AS score
    FROM weights CROSS JOIN postings USING (term) WHERE space IN ({spaces}) GROUP BY doc)
SELECT id, score / 1e12 FROM scores CROSS JOIN docs USING (doc)
WHERE score >= (SELECT min(score) FROM (SELECT score FROM scores ORDER BY score DESC LIMIT :limit))
ORDER BY score DESC, id DESC LIMIT :limit
"""
_ONCE = "MATERIALIZED" if sqlite3.sqlite_version_info >= (3, 35) else ""  # only for speed


class Bm25Index:
    """Each call is a few statements, during which SQLite does not hold the interpreter's lock."""

    def __init__(self, k1: float, b: float) -> None:
        self._k1, self._b = k1, b
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self._frequencies: LRUCache[tuple[bytes, str], int] = LRUCache(MAX_CACHED_TERMS)

    def close(self) -> None:
        self._db.close()

    def replace(self, space: int, removed: Sequence[str], added: Sequence[Document]) -> None:
        self._frequencies = LRUCache(MAX_CACHED_TERMS)
        counted = [(document, document.terms or Counter(terms_of(document.text))) for document in added]
        rows = [(document.id, sum(counts.values()), counts, document.payload) for document, counts in counted]
        names = _json([*removed, *(document.id for document in added)])
        self._db.execute(
            "DELETE FROM docs WHERE space = ? AND id IN (SELECT value FROM json_each(?))", (space, names)
        )
        self._db.execute(
            "INSERT INTO docs SELECT NULL, ?, json_extract(value, '$[0]'), json_extract(value, '$[1]'),"
            " json_extract(value, '$[2]'), json_extract(value, '$[3]') FROM json_each(?)",
            (space, _json(rows)),
        )

    def drop(self, space: int) -> None:
        self._frequencies = LRUCache(MAX_CACHED_TERMS)
        for table in ("postings", "docs", "spaces"):
            self._db.execute(f"DELETE FROM {table} WHERE space = ?", (space,))

    def payloads(self, spaces: Sequence[int], ids: Sequence[str]) -> dict[str, msgspec.Raw]:
        (found,) = self._db.execute(
            "SELECT json_group_object(id, json(payload)) FROM docs"
            f" WHERE space IN ({','.join(map(str, spaces))}) AND id IN (SELECT value FROM json_each(?))",
            (_json(ids),),
        ).fetchone()
        return msgspec.json.decode(found, type=dict[str, msgspec.Raw])

    def search(self, spaces: Sequence[int], query: Terms, limit: int) -> list[tuple[str, float]]:
        among = ",".join(map(str, spaces))
        docs, length = self._db.execute(
            f"SELECT total(docs), total(length) FROM spaces WHERE space IN ({among})"
        ).fetchone()
        found = sorted((n, term) for term, n in self._frequencies_in(among, query).items() if n)
        if not found:
            return []
        weights = {
            term: query[term] * (self._k1 + 1) * math.log(1 + (docs - n + 0.5) / (n + 0.5))
            for n, term in found[:MAX_QUERY_TERMS]
        }
        values = {
            "weights": _json(weights),
            "fixed": self._k1 * (1 - self._b),
            "per_word": self._k1 * self._b * docs / length,
            "limit": limit,
        }
        return self._db.execute(_RANKED.format(spaces=among, once=_ONCE), values).fetchall()

    def _frequencies_in(self, among: str, terms: Terms) -> dict[str, int]:
        """How many documents have each term."""
        spaces = hashlib.sha256(among.encode()).digest()
        known = {term: self._frequencies.get((spaces, term)) for term in terms}
        (counted,) = self._db.execute(
            "SELECT json_group_object(value, (SELECT count(*) FROM postings"
            f" WHERE space IN ({among}) AND term = value)) FROM json_each(?)",
            (_json([term for term, n in known.items() if n is None]),),
        ).fetchone()
        new = msgspec.json.decode(counted, type=dict[str, int])
        self._frequencies.update({(spaces, term): n for term, n in new.items() if n})
        return {term: n for term, n in known.items() if n} | new


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
