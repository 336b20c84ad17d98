"""A stdio server whose one tool is described by a file, as that was when the process started.

The tool answers with that version, or exits if it is told to. The version `mute` lists no tools.
"""

import json
import sys
from pathlib import Path


def main():
    version = Path(sys.argv[1]).read_text()
    about = {"name": "versioned", "version": version}
    tools = [{"name": "run", "description": version, "inputSchema": {"type": "object"}}]
    results = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about},
        "ping": {},
        "tools/list": None if version == "mute" else {"tools": tools},
        "tools/call": {"content": [{"type": "text", "text": version}]},
    }
    for message in map(json.loads, sys.stdin):
        if message.get("params", {}).get("arguments", {}).get("exit"):
            return
        if "id" in message:
            result = results.get(message["method"])
            outcome = {"error": {"code": -32601, "message": "no"}} if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome}), flush=True)


if __name__ == "__main__":
    main()
