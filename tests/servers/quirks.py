"""A legacy server with one small fault in its messages. It uses no library, and starts at once.

    python quirks.py QUIRK RUNS_FILE    serves it on stdio, and adds a line to the file for each tool run

Each quirk names an official client that puts up with it. It takes the request and the correct response, and
changes that in place, or returns what to write instead.
"""

import json
import os
import sys
from pathlib import Path

PYTHON, TYPESCRIPT = "python", "typescript"
IN_MESSAGES, ON_STDIO = {}, {}


def quirk(family, client, method=None):
    def register(change):
        def apply(request, response):
            return change(request, response) if method in (None, request.get("method")) else None

        family[change.__name__] = client, apply
        return change

    return register


def correct_response(request):
    results = {
        "initialize": {
            "protocolVersion": "2025-03-26",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "quirky", "version": "1"},
        },
        "ping": {},
        "tools/list": {"tools": [{"name": "run", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "ran"}]},
    }
    if request["method"] in results:
        return {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}
    return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "Method not found"}}


def encoded(message):
    return json.dumps(message).encode()


def written(change, request):
    response = correct_response(request)
    instead = change(request, response)
    return encoded(response) if instead is None else instead


def cursor_of(request):
    return (request.get("params") or {}).get("cursor")


@quirk(IN_MESSAGES, TYPESCRIPT)
def id_as_text(request, response):
    response["id"] = str(response["id"])


@quirk(IN_MESSAGES, TYPESCRIPT)
def id_as_float(request, response):
    response["id"] = float(response["id"])


@quirk(IN_MESSAGES, PYTHON)
def null_error(request, response):
    response.setdefault("error", None)


@quirk(IN_MESSAGES, PYTHON)
def empty_error(request, response):
    response.setdefault("error", {})


@quirk(IN_MESSAGES, PYTHON)
def error_code_as_text(request, response):
    if "error" in response:
        response["error"]["code"] = "-32601"


@quirk(IN_MESSAGES, PYTHON)
def unknown_member(request, response):
    response["took_ms"] = 3


@quirk(IN_MESSAGES, PYTHON, "tools/call")
def not_a_number(request, response):
    response["result"]["structuredContent"] = {"mean": float("nan"), "most": float("inf")}


@quirk(IN_MESSAGES, TYPESCRIPT, "tools/call")
def latin_1(request, response):
    return encoded(response).replace(b"ran", b"ran caf\xe9")


@quirk(IN_MESSAGES, TYPESCRIPT, "tools/call")
def half_an_emoji(request, response):
    response["result"]["content"][0]["text"] += " \ud83d"


@quirk(IN_MESSAGES, TYPESCRIPT, "initialize")
def no_capabilities(request, response):
    response["result"]["capabilities"] = {}


@quirk(IN_MESSAGES, PYTHON, "initialize")
def declares_only_prompts(request, response):
    response["result"]["capabilities"] = {"tools": None, "prompts": {}}


@quirk(IN_MESSAGES, TYPESCRIPT, "initialize")
def oldest_revision(request, response):
    response["result"]["protocolVersion"] = "2024-10-07"


@quirk(IN_MESSAGES, TYPESCRIPT, "ping")
def null_result_for_ping(request, response):
    response["result"] = None


@quirk(IN_MESSAGES, TYPESCRIPT, "tools/list")
def endless_cursor(request, response):
    response["result"]["nextCursor"] = "again"


@quirk(IN_MESSAGES, TYPESCRIPT, "tools/list")
def empty_cursor_starts_again(request, response):
    response["result"]["nextCursor"] = ""


@quirk(IN_MESSAGES, TYPESCRIPT, "tools/list")
def empty_cursor_is_refused(request, response):
    response["result"]["nextCursor"] = ""
    if cursor_of(request) == "":
        del response["result"]
        response["error"] = {"code": -32602, "message": "Invalid cursor"}


@quirk(IN_MESSAGES, PYTHON, "tools/list")
def nulls_in_definition(request, response):
    response["result"]["nextCursor"] = None
    response["result"]["tools"][0] |= dict.fromkeys(
        ("title", "description", "outputSchema", "icons", "_meta")
    )
    response["result"]["tools"][0]["annotations"] = {"title": None, "readOnlyHint": None}


@quirk(IN_MESSAGES, PYTHON, "tools/list")
def nulls_in_schema(request, response):
    response["result"]["tools"][0]["inputSchema"] |= {"properties": None, "required": None}


@quirk(IN_MESSAGES, PYTHON, "tools/list")
def boolean_schema(request, response):
    response["result"]["tools"][0]["inputSchema"]["properties"] = {"anything": True, "nothing": False}


@quirk(IN_MESSAGES, PYTHON, "tools/list")
def hint_as_text(request, response):
    response["result"]["tools"][0]["annotations"] = {"readOnlyHint": "true"}


@quirk(IN_MESSAGES, TYPESCRIPT, "tools/list")
def pythons_name_for_a_type(request, response):
    response["result"]["tools"][0]["inputSchema"]["properties"] = {"count": {"type": "int"}}


@quirk(ON_STDIO, TYPESCRIPT)
def prints_the_request(request, response):
    return b"[DEBUG] got %b\n%b" % (encoded(request), encoded(response))


@quirk(ON_STDIO, TYPESCRIPT)
def prints_the_response(request, response):
    return b"sending %b\n%b" % (encoded(response), encoded(response))


@quirk(ON_STDIO, TYPESCRIPT)
def prints_a_python_dict(request, response):
    return b"%r\n%b" % (request, encoded(response))


@quirk(ON_STDIO, TYPESCRIPT)
def pretty_prints_the_request(request, response):
    return b"%b\n%b" % (json.dumps(request, indent=2).encode(), encoded(response))


@quirk(ON_STDIO, TYPESCRIPT, "tools/call")
def echoes_the_request(request, response):
    return b"%b\n%b" % (encoded(request), encoded(response))


@quirk(ON_STDIO, TYPESCRIPT)
def logs_json(request, response):
    lines = [{"level": 30, "id": request["id"], "result": "ok"}, {"request": request}, [1, 2], response]
    return b"\n".join(map(encoded, lines))


@quirk(ON_STDIO, TYPESCRIPT)
def blank_lines_and_crlf(request, response):
    return b"\r\n\n%b\r" % encoded(response)


@quirk(ON_STDIO, TYPESCRIPT)
def answers_twice(request, response):
    return b"\n".join([encoded(response)] * 2)


@quirk(ON_STDIO, TYPESCRIPT, "ping")
def ignores_ping(request, response):
    return b""


@quirk(ON_STDIO, TYPESCRIPT)
def exits_on_an_unknown_method(request, response):
    if "error" in response or request["method"] == "ping":
        sys.exit(1)


@quirk(ON_STDIO, TYPESCRIPT)
def needs_a_shell(request, response):
    assert os.environ["SHELL"]


if __name__ == "__main__":
    _, change = (IN_MESSAGES | ON_STDIO)[sys.argv[1]]
    for request in map(json.loads, sys.stdin):
        if "id" in request and "method" in request:
            if request["method"] == "tools/call":
                with Path(sys.argv[2]).open("a") as runs:
                    print(sys.argv[1], file=runs)
            os.write(1, written(change, request) + b"\n")
