"""The time of `memory__search` through a running gateway, against a raw FTS5 query on the same texts.

    .venv/bin/python -m benchmarks.memory_speed

The texts are 8 to 40 words from a seeded Zipf distribution, whose commonest are English function
words. One kind of query is a question with some of those, and the other only three keywords.
"""

import asyncio
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.memory_recall import fts5
from benchmarks.stage import Stage
from benchmarks.wire import Client

COMMON = ["the", "to", "and", "a", "of", "in", "is", "for", "that", "it", "with", "on", "does", "what"]
QUERIES = 200


def corpus(size):
    chance = random.Random(8)
    rare = ["".join(chance.choices("bcdfgklmnprtvzaeiou", k=chance.randint(4, 9))) for _ in range(30_000)]
    words = COMMON + rare
    weights = list(itertools.accumulate(1 / (rank + 2.7) for rank in range(len(words))))
    texts = [
        " ".join(chance.choices(words, cum_weights=weights, k=chance.randint(8, 40))) for _ in range(size)
    ]
    keywords = [chance.choices([w for w in text.split() if w not in COMMON], k=3) for text in texts[:QUERIES]]
    return texts, {
        "question": ["what {} does the {} {}?".format(*three) for three in keywords],
        "keywords": [" ".join(three) for three in keywords],
    }


async def timed(work):
    started = time.perf_counter()
    await work
    return (time.perf_counter() - started) * 1000


async def beside(caller, work):
    """The result of `work`, and the times of the ordinary calls made meanwhile."""
    task, times = asyncio.ensure_future(work), []
    while not task.done():
        times.append(await timed(caller.echo(1, "hello")))
        await asyncio.sleep(0.005)
    return task.result(), f"median {statistics.median(times):.1f} ms, worst {max(times):.0f} ms"


async def measure(port, key, texts, queries):
    searcher, caller = [
        await Client.connect(port, "modern", tool, key) for tool in ("memory__search", "modern__echo")
    ]
    searcher.headers = searcher.headers.replace(b", text/event-stream", b"")  # so a long wait is no stream
    raw = fts5(texts)

    async def search(query):
        assert (await searcher.call(1, {"query": query}))["structuredContent"]["items"]

    async def search_all(each):
        return statistics.median([await timed(search(query)) for query in each])

    async def search_raw(query):
        assert raw(query)

    first, others = await beside(caller, timed(search(queries["question"][0])))
    print(f"  first search, which builds the index: {first / 1000:.1f} s; other calls: {others}")
    floor = statistics.median([await timed(searcher.call(1, {"query": "0"})) for _ in range(QUERIES)])
    print(f"  a search that matches nothing, which is the cost of the call itself: {floor:.1f} ms")
    for kind, each in queries.items():
        ours, theirs = (
            await search_all(each),
            statistics.median([await timed(search_raw(query)) for query in each]),
        )
        _, others = await beside(caller, search_all(each))
        print(
            f"  {kind}: {ours:.1f} ms, FTS5 {theirs:.1f} ms, ratio {ours / theirs:.2f}; other calls: {others}"
        )


def main():
    for size in (10_000, 100_000):
        texts, queries = corpus(size)
        with tempfile.TemporaryDirectory() as folder, Stage(Path(folder), pinned=False) as stage:
            gateway = stage.gateway({"modern": stage.upstream("modern")})
            file = Path(folder, "memories.jsonl")
            file.write_text("".join(json.dumps({"memory": text, "owner": "admin"}) + "\n" for text in texts))
            command = [sys.executable, "-m", "gateway", "memory", "import", file, "-c", gateway.config]
            subprocess.run(command, check=True, capture_output=True)
            print(f"{size} entries")
            uvloop.run(measure(gateway.port, gateway.key, texts, queries))


if __name__ == "__main__":
    main()
