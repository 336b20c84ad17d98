"""The time of `tools__search` among 5,000 tools through a running gateway, against that of a plain call.

    .venv/bin/python -m benchmarks.tool_search_speed FOLDER [--model Xenova/all-MiniLM-L6-v2]

The tools and queries are LiveMCPBench's, read from FOLDER. Its tools are repeated under new names, and
dealt to 50 upstreams in their order. Each query is asked once. Five calls follow it, of which
the last is timed, so that a call does not pay for the search before it.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

import uvloop

from benchmarks.memory_speed import beside, timed
from benchmarks.stage import Stage, memory_of
from benchmarks.tool_data import live_mcp_bench, upstreams_for
from benchmarks.tool_recall import SEARCHING, searcher
from benchmarks.wire import Client

UPSTREAMS, TOOLS_OF_EACH = 50, 100


def repeated(servers):
    tools = itertools.cycle(tool for each in servers.values() for tool in each)
    return {
        f"server{number}": [
            tool | {"name": f"{tool['name']}_{place}"}
            for place, tool in enumerate(itertools.islice(tools, TOOLS_OF_EACH))
        ]
        for number in range(UPSTREAMS)
    }


async def measure(gateway, queries, by_meaning):
    caller = await Client.connect(gateway.port, "modern", "modern__echo", gateway.key)
    caller.headers = caller.headers.replace(b", text/event-stream", b"")
    await caller.echo(1, "hello")
    first, others = await beside(caller, timed(searcher(gateway, by_meaning)))
    print(f"until all are indexed: {first / 1000:.1f} s; other calls: {others}")
    search = await searcher(gateway, by_meaning)
    searches, calls = [], []
    for query in queries:
        searches.append(await timed(search(query)))
        calls.append([await timed(caller.echo(1, "hello")) for _ in range(5)][-1])
    median, high, call = (
        statistics.median(searches),
        statistics.quantiles(searches, n=20)[-1],
        statistics.median(calls),
    )
    print(f"a search: median {median:.2f} ms, 95th percentile {high:.2f} ms")
    print(f"a call: median {call:.2f} ms; a search is {median / call:.1f} of those")
    print(f"resident: {memory_of(gateway.process)[0]:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model")
    options = parser.parse_args()
    data = live_mcp_bench(options.folder)
    memory = {"enabled": False} | ({"embeddings": {"model": options.model}} if options.model else {})
    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        upstreams = upstreams_for(stage, repeated(data.servers)) | {"modern": stage.upstream("modern")}
        gateway = stage.gateway(upstreams, memory=memory, **SEARCHING)
        queries = [query for task in data.tasks for query in task.queries]
        uvloop.run(measure(gateway, queries, bool(options.model)))


if __name__ == "__main__":
    main()
