"""A stdio server whose one tool is described by a file, as that was when the process started."""

import json
import sys
from pathlib import Path


def main():
    version = Path(sys.argv[1]).read_text()
    about = {"name": "versioned", "version": version}
    results = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about},
        "ping": {},
        "tools/list": {"tools": [{"name": "run", "description": version, "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": version}]},
    }
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = results.get(message["method"])
            outcome = {"error": {"code": -32601, "message": "no"}} if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome}), flush=True)


if __name__ == "__main__":
    main()
