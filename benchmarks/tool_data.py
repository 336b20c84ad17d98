"""Public sets of real tool definitions and queries, and a server that lists them. No data is kept here.

| Set | From | Licence | Files |
|---|---|---|---|
| LiveMCPBench (Mo et al., 2025) | icip-cas/LiveMCPBench | Apache-2.0 | tools.json, all_annotations.json |
| MetaTool (Huang et al., 2024) | HowieHwong/MetaTool | MIT | plugin_des.json, all_clean_data.csv |
| BFCL (Patil et al., 2025) | ShishirPatil/gorilla | Apache-2.0 | both of BFCL_v4_live_multiple.json |

Each reader takes a folder with those files somewhere in it, such as a clone.
"""

import asyncio
import csv
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks.stage import free_port
from benchmarks.wire import EchoServer


class Task(NamedTuple):
    queries: list[str]
    needed: set[str]  # the names of tools


class ToolSet(NamedTuple):
    servers: dict[str, list[dict]]
    tasks: list[Task]


def live_mcp_bench(folder):
    """Each step that a person wrote down is a query. Needed tools that no server has are left out."""
    servers = {
        re.sub("[^a-z0-9]+", "-", name.lower()): [_as_listed(tool) for tool in server["tools"]]
        for each in json.loads(_file(folder, "tools.json", "LiveMCPTool").read_bytes())
        for name, server in each["tools"].items()
    }
    names = {tool["name"] for tools in servers.values() for tool in tools}
    notes = [
        each["Annotator Metadata"] for each in json.loads(_file(folder, "all_annotations.json").read_bytes())
    ]
    tasks = [Task(_numbered(each["Steps"]), names.intersection(_numbered(each["Tools"]))) for each in notes]
    return ToolSet(servers, [task for task in tasks if task.needed])


def meta_tool(folder):
    """Every twentieth query. Its tools have no parameters."""
    about = json.loads(_file(folder, "plugin_des.json").read_bytes())
    tools = [_as_listed({"name": name, "description": text}) for name, text in about.items()]
    with _file(folder, "all_clean_data.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[::20]
    return ToolSet({"plugins": tools}, [Task([row["Query"]], {row["Tool"]}) for row in rows])


def bfcl(folder):
    """The functions of all cases as one catalog, each by its first definition."""
    files = sorted(folder.rglob("BFCL_v4_live_multiple.json"), key=lambda path: len(path.parts))
    cases, answers = ([json.loads(line) for line in file.read_bytes().splitlines()] for file in files)
    tools = {}
    for each in (each for case in cases for each in case["function"]):
        tools.setdefault(each["name"], _as_listed(each | {"inputSchema": _json_schema(each["parameters"])}))
    tasks = [
        Task([case["question"][0][-1]["content"][:2000]], set(answer["ground_truth"][0]))
        for case, answer in zip(cases, answers, strict=True)
    ]
    return ToolSet({"functions": list(tools.values())}, tasks)


READERS = {"livemcpbench": live_mcp_bench, "metatool": meta_tool, "bfcl": bfcl}


def upstreams_for(stage, servers):
    port, file = free_port(), stage.folder / "servers.json"
    file.write_text(json.dumps(servers))
    stage.start(port, sys.executable, "-m", "benchmarks.tool_data", port, file)
    return {name: {"url": f"http://127.0.0.1:{port}/{name}"} for name in servers}


def _file(folder, name, parent=""):
    return max(folder.rglob(name), key=lambda path: path.parent.name == parent)


def _numbered(lines):
    return [line.lstrip("0123456789").lstrip(". ").strip() for line in lines.splitlines() if line.strip()]


def _json_schema(node):
    """BFCL names its types as Python does."""
    if not isinstance(node, dict):
        return node
    types = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
    return {
        key: types.get(value, value) if key == "type" and isinstance(value, str) else _json_schema(value)
        for key, value in node.items()
    }


def _as_listed(tool):
    schema = (tool.get("inputSchema") or {}) | {"type": "object"}
    return {"name": tool["name"], "description": tool.get("description") or "", "inputSchema": schema}


class CatalogServer(EchoServer):
    """Its path names the server that it stands for."""

    def __init__(self, servers):
        super().__init__("modern", 1)
        self.servers = servers

    def message(self, head, body):
        self.tools = self.servers[head.split()[1].decode().removeprefix("/")]
        super().message(head, body)

    def answer(self, method, params):
        result = super().answer(method, params)
        return result | {"tools": self.tools} if method == "tools/list" else result


async def serve_catalog(port, servers):
    server = await asyncio.get_running_loop().create_server(lambda: CatalogServer(servers), "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve_catalog(int(sys.argv[1]), json.loads(Path(sys.argv[2]).read_bytes())))
