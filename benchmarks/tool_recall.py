"""Recall at 5 of `tools__search` through a running gateway, on a set that benchmarks/tool_data.py reads.

    .venv/bin/python -m benchmarks.tool_recall livemcpbench FOLDER [--model Xenova/all-MiniLM-L6-v2]

A task's recall is the share of its needed tools that are among the first five for any of its queries.
The yardstick is FTS5's BM25 over split names, which weigh three times as much as descriptions and
parameters' names, and with a model, that fused with cosine similarity by reciprocal rank.
"""

import argparse
import asyncio
import random
import re
import sqlite3
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks.stage import Stage
from benchmarks.tool_data import READERS, upstreams_for
from benchmarks.wire import Client
from gateway.upstream.lists.naming import exposed_name

TOP = 5
NAME_LIMIT = 48  # the default
SEARCHING = {"toolsets": {"all": {"discovery": "search"}}}


def split(text):
    return re.sub(r"[_.-]|(?<=[a-z0-9])(?=[A-Z])", " ", text)


def yardstick(servers, embedder):
    names, rows = [], []
    for server, tools in servers.items():
        for tool in tools:
            parameters = split(" ".join(tool["inputSchema"].get("properties") or ()))
            names.append(tool["name"])
            rows.append((split(f"{server} {tool['name']}"), tool["description"], parameters))
    db = sqlite3.connect(":memory:")
    db.execute("CREATE VIRTUAL TABLE f USING fts5 (name, about, parameters, tokenize = 'porter unicode61')")
    db.executemany("INSERT INTO f VALUES (?, ?, ?)", rows)
    if embedder:
        from gateway.search.embeddings import Vectors

        vectors = Vectors()
        for number, row in enumerate(rows):
            vectors.put(number, embedder.embed(" ".join(row)))

    def search(query):
        match = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)) or '""'
        found = db.execute("SELECT rowid - 1 FROM f(?) ORDER BY bm25(f, 3, 1, 1) LIMIT 100", (match,))
        rankings, scores = [[number for (number,) in found]], Counter()
        if embedder:
            near = sorted(vectors.nearest(embedder.embed(query), 100), key=lambda hit: -hit[1])
            rankings.append([number for number, _ in near])
        for ranking in rankings:
            scores.update({number: 1 / (60 + rank) for rank, number in enumerate(ranking, start=1)})
        return {names[number] for number, _ in scores.most_common(TOP)}

    return search


async def searcher(gateway, by_meaning):
    """Once every tool is indexed."""
    client = await Client.connect(gateway.port, "modern", "tools__search", gateway.key, "/mcp/all")
    client.headers = client.headers.replace(b", text/event-stream", b"")  # so a long wait is no stream

    async def search(query):
        return (await client.call(1, {"query": query, "limit": TOP}))["structuredContent"]["items"]

    for _ in range(6000):
        if await search("xylophonist" if by_meaning else "search"):  # only its meaning can find a tool
            return search
        await asyncio.sleep(0.1)
    raise SystemExit("the tools were not indexed in ten minutes")


async def hits_through(gateway, data, by_meaning):
    names = {
        exposed_name(up, tool["name"], NAME_LIMIT): tool["name"]
        for up, each in data.servers.items()
        for tool in each
    }
    search, queries = await searcher(gateway, by_meaning), {q for task in data.tasks for q in task.queries}
    return {query: {names[hit["name"]] for hit in await search(query)} for query in queries}


def recalls(tasks, hits_for):
    return [len(task.needed & set().union(*map(hits_for, task.queries))) / len(task.needed) for task in tasks]


def compare(data, model):
    memory, embedder = {"enabled": False}, None
    if model:
        from gateway.search.embeddings import Embedder

        memory, embedder = memory | {"embeddings": {"model": model}}, Embedder(model)
    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder), pinned=False) as stage:
        gateway = stage.gateway(upstreams_for(stage, data.servers), memory=memory, policy={}, **SEARCHING)
        ours = recalls(data.tasks, uvloop.run(hits_through(gateway, data, bool(model))).get)
    theirs = recalls(data.tasks, yardstick(data.servers, embedder))
    gains, chance = [a - b for a, b in zip(ours, theirs, strict=True)], random.Random(1)
    means = sorted(statistics.fmean(chance.choices(gains, k=len(gains))) for _ in range(2000))
    print(
        f"{'with embeddings' if model else 'keywords':16}{statistics.fmean(ours):.3f},"
        f" yardstick {statistics.fmean(theirs):.3f};"
        f" 95% interval of the gain {means[50]:+.3f} to {means[-50]:+.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("set", choices=READERS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model")
    options = parser.parse_args()
    data = READERS[options.set](options.folder)
    print(f"{sum(map(len, data.servers.values()))} tools, {len(data.tasks)} tasks")
    for model in dict.fromkeys((None, options.model)):
        compare(data, model)


if __name__ == "__main__":
    main()
