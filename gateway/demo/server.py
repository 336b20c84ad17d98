"""Just enough of an MCP server to offer typed functions as tools, in one era only."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

import msgspec

from gateway import __version__
from gateway.protocol import versions
from gateway.protocol.errors import INVALID_PARAMS, RpcError, method_not_found, quoted
from gateway.protocol.fields import fields_of, raw, read, require
from gateway.protocol.messages import Request, Response, one_line, parse_one
from gateway.protocol.tools import schema_of

Tool = TypeVar("Tool", bound=Callable[[Any], msgspec.Struct])


class DemoServer:
    def __init__(self, name: str, era: versions.Era, instructions: str) -> None:
        self._info = {"name": name, "version": __version__}
        self._era = era
        self._about = {"capabilities": {"tools": {}}, "instructions": instructions}
        self._tools: dict[str, tuple[Callable[[Any], msgspec.Struct], type]] = {}
        self._definitions: list[dict[str, Any]] = []

    def tool(self, *, read_only: bool, open_world: bool = False) -> Callable[[Tool], Tool]:
        """The function takes one struct and returns another. A ValueError is reported to the model."""

        def add(function: Tool) -> Tool:
            takes, gives = get_type_hints(function).values()
            self._tools[function.__name__] = function, takes
            self._definitions.append(
                {
                    "name": function.__name__,
                    "description": function.__doc__,
                    "inputSchema": schema_of(takes),
                    "outputSchema": schema_of(gives),
                    "annotations": {
                        "readOnlyHint": read_only,
                        "destructiveHint": not read_only,
                        "openWorldHint": open_world,
                    },
                }
            )
            return function

        return add

    def run(self) -> None:
        for line in sys.stdin.buffer:
            request = None
            try:
                if not isinstance(request := parse_one(line), Request):
                    continue
                response = Response(request.id, fields_of(**self._answer(request)))
            except RpcError as error:
                response = Response.failure(request.id if isinstance(request, Request) else None, error)
            sys.stdout.buffer.write(one_line(response) + b"\n")
            sys.stdout.buffer.flush()

    def _answer(self, request: Request) -> dict[str, Any]:
        modern = self._era == "modern"
        complete = (
            {"resultType": "complete", "_meta": {versions.SERVER_INFO_KEY: self._info}} if modern else {}
        )
        cacheable = {**complete, "ttlMs": 3_600_000, "cacheScope": "public"} if modern else {}
        match request.method:
            case "server/discover" if modern:
                return {"supportedVersions": [versions.MODERN], **self._about, **cacheable}
            case "initialize" if not modern:
                asked = read(request.params.get("protocolVersion"), str)
                version = asked if asked in versions.LEGACY else versions.NEWEST_LEGACY
                return {"protocolVersion": version, "serverInfo": self._info, **self._about}
            case "ping" if not modern:
                return {}
            case "tools/list":
                return {"tools": self._definitions, **cacheable}
            case "tools/call":
                return {**self._call(request), **complete}
        raise method_not_found(request.method)

    def _call(self, request: Request) -> dict[str, Any]:
        name = require(request.params, "name", str)
        if name not in self._tools:
            raise RpcError(INVALID_PARAMS, f"Unknown tool: {quoted(name)}")
        function, takes = self._tools[name]
        try:
            output = function(msgspec.json.decode(request.params.get("arguments", raw({})), type=takes))
        except (ValueError, OverflowError) as error:
            return {"content": [{"type": "text", "text": str(error)}], "isError": True}
        text = msgspec.json.encode(output).decode()
        return {"content": [{"type": "text", "text": text}], "structuredContent": output}
