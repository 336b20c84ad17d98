"""Recall at 10 of memory search, on a file in the format of the LoCoMo data set (Maharana et al., 2024).

    .venv/bin/python -m benchmarks.memory_recall locomo10.json [--model Xenova/all-MiniLM-L6-v2]

Each conversation is one owner, and each turn one memory. A question's recall is the share of its
evidence turns among the first ten results. Adversarial questions (category 5) are left out.
"""

import argparse
import asyncio
import json
import re
import sqlite3
import statistics
import tempfile
from pathlib import Path

from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.memory.entries import Memory, MemoryStore
from gateway.memory.index import MemoryIndex
from gateway.memory.memories import Memories
from gateway.search.index import SearchIndex
from gateway.settings import model
from gateway.store.sqlite.store import SqliteStore


def fts5(texts):
    """The yardstick: SQLite's own BM25, over any of a query's words."""
    db = sqlite3.connect(":memory:")
    db.execute("CREATE VIRTUAL TABLE f USING fts5 (text, tokenize = 'porter unicode61')")
    db.executemany("INSERT INTO f (rowid, text) VALUES (?, ?)", enumerate(texts))

    def search(query):
        match = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query))
        return db.execute(
            "SELECT rowid, text FROM f WHERE f MATCH ? ORDER BY rank LIMIT 10", (match,)
        ).fetchall()

    return search


def conversations(file):
    for sample in json.loads(file.read_text()):
        sessions = [turns for turns in sample["conversation"].values() if isinstance(turns, list)]
        turns = {turn["dia_id"]: f"{turn['speaker']}: {turn['text']}" for each in sessions for turn in each}
        asked = [
            (qa["question"], {turns[e] for e in qa["evidence"] if e in turns})
            for qa in sample["qa"]
            if qa["category"] != 5
        ]
        yield list(turns.values()), [(question, evidence) for question, evidence in asked if evidence]


async def recalls(file, embedder):
    clock, found = Clock(), []
    with tempfile.TemporaryDirectory() as folder:
        store = await SqliteStore.open(Path(folder, "store.db"), clock)
        entries = MemoryStore(store, clock)
        search = MemoryIndex(entries, SearchIndex(embedder), store, clock)
        memories, now = Memories(model.MemorySettings(), entries, search, clock), clock.moment()
        for owner, (texts, asked) in enumerate(conversations(file)):
            user = Principal(str(owner))
            made = [
                Memory(f"m{owner}_{n}", text, "private", (), (), user.id, user.id, 1, now, now)
                for n, text in enumerate(texts)
            ]
            await memories.restore(user.id, made)
            for question, evidence in asked:
                hits = {entry.memory for entry, _ in await memories.search(user, question, None, 10)}
                found.append(len(hits & evidence) / len(evidence))
        await search.close()
        await store.close()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model")
    options = parser.parse_args()
    results = {"FTS5, porter": [], "default": asyncio.run(recalls(options.file, None))}
    for texts, asked in conversations(options.file):
        search = fts5(texts)
        results["FTS5, porter"] += [
            len({text for _, text in search(q)} & evidence) / len(evidence) for q, evidence in asked
        ]
    if options.model:
        from gateway.search.embeddings import Embedder

        results["with embeddings"] = asyncio.run(recalls(options.file, Embedder(options.model)))
    for name, found in results.items():
        print(f"{name:18}{statistics.mean(found):.3f} over {len(found)} questions")


if __name__ == "__main__":
    main()
