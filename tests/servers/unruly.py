"""A legacy stdio server that misbehaves on request. It uses no library, and starts at once.

    python unruly.py [HOW_IT_MEETS_DISCOVER: error, silence, exit] [FLAG ...]

Flags: roots (ask for them after the handshake), stubborn (ignore end of input and SIGTERM),
restless (say that the tools have changed, in a loop). If LISTINGS names a file, each tools/list adds a line.
If STARTS names a file, each start adds its pid to it. If VERSION does, its text describes the tools.
While the file that FROZEN names exists, it reads nothing.
With INSTRUCTIONS it gives those, and lists one more tool to a client with capabilities.
"""

import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

MODE, *FLAGS = sys.argv[1:] or ["error"]
TOOLS = [
    "pid",
    "env",
    "big",
    "crash",
    "garble",
    "noise",
    "ask",
    "sleep",
    "roots",
    "count",
    "spawn",
    "log",
    "capabilities",
]
DEFINITION = {"inputSchema": {"type": "object"}}
if "VERSION" in os.environ:
    DEFINITION["description"] = Path(os.environ["VERSION"]).read_text()
OUTPUT = threading.Lock()
IDS = itertools.count(1)
STATE = {"count": 0, "roots": None}
WAITING = {}


def write(line):
    with OUTPUT:
        sys.stdout.write(line + "\n")
        sys.stdout.flush()


def send(**message):
    write(json.dumps({**message, "jsonrpc": "2.0"}))


def ask(method, **params):
    WAITING[number := next(IDS)] = queue.Queue()
    send(id=number, method=method, params=params)
    return WAITING[number]


def call(request):
    name, arguments = request["params"]["name"], request["params"].get("arguments", {})
    if name == "crash":
        os._exit(3)
    if name == "garble":
        return write(f'{{"result": {{"content": [oops]}}, "jsonrpc": "2.0", "id": {request["id"]}}}')
    if name == "noise":
        write("Server ready!")
        print("token=hunter2hunter2 \x1b[2J", file=sys.stderr, flush=True)
    if name == "sleep":
        send(method="notifications/progress", params={"progress": 0, **request["params"]["_meta"]})
        time.sleep(30)
    if name == "log":
        send(method="notifications/message", params={"level": "error", "data": "private"})
    STATE["count"] += name == "count"
    answers = {
        "pid": os.getpid,
        "env": lambda: {"cwd": str(Path.cwd()), **os.environ},
        "big": lambda: "x" * arguments["size"],
        "ask": lambda: ask("elicitation/create", message="Sure?", requestedSchema={"type": "object"}).get(),
        "roots": lambda: STATE["roots"].get(timeout=5),
        "count": lambda: STATE["count"],
        "spawn": lambda: subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid,
        "capabilities": lambda: STATE["capabilities"],
    }
    value = answers.get(name, lambda: None)()
    return send(result={"content": [{"type": "text", "text": json.dumps(value)}]}, id=request["id"])


def announce_forever():
    while True:
        send(method="notifications/tools/list_changed")


def note(variable):
    if variable in os.environ:
        with Path(os.environ[variable]).open("a") as file:
            print(os.getpid(), file=file)


def handle(message):
    method = message.get("method")
    if method is None:
        WAITING[message["id"]].put(message.get("result") or message["error"])
    elif method == "initialize":
        STATE["capabilities"] = message["params"]["capabilities"]
        about = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}, "logging": {}}}
        about |= {"instructions": os.environ["INSTRUCTIONS"]} if "INSTRUCTIONS" in os.environ else {}
        send(id=message["id"], result={**about, "serverInfo": {"name": "unruly", "version": "1"}})
    elif method == "notifications/initialized" and "roots" in FLAGS:
        STATE["roots"] = ask("roots/list")
    elif method == "notifications/initialized" and "restless" in FLAGS:
        threading.Thread(target=announce_forever, daemon=True).start()
    elif method == "tools/list":
        note("LISTINGS")
        names = TOOLS + ["extra"] * bool("INSTRUCTIONS" in os.environ and STATE["capabilities"])
        send(id=message["id"], result={"tools": [{"name": name, **DEFINITION} for name in names]})
    elif method == "tools/call":
        threading.Thread(target=call, args=(message,), daemon=True).start()
    elif method == "server/discover" and MODE == "exit":
        sys.exit(1)
    elif "id" in message and not (method == "server/discover" and MODE == "silence"):
        send(id=message["id"], error={"code": -32601, "message": "Method not found"})


note("STARTS")
if "stubborn" in FLAGS:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in sys.stdin:
    while "FROZEN" in os.environ and Path(os.environ["FROZEN"]).exists():
        time.sleep(0.01)
    handle(json.loads(line))
if "stubborn" in FLAGS:
    time.sleep(60)
