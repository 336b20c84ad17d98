"""`/openapi.json`, generated from the types that the routes declare."""

import asyncio
import inspect
from collections.abc import Sequence
from functools import cache
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from gateway import __version__
from gateway.api.routes import Route
from gateway.http.bodies import json_response

_REFERENCE = "#/components/schemas/{name}"


class Fault(Struct):
    code: str
    message: str


class ErrorResponse(Struct):
    error: Fault


def openapi_route(routes: Sequence[Route], base_url: str) -> web.RouteDef:
    document = cache(lambda: describe(routes, base_url))

    async def openapi(_request: web.Request) -> web.Response:
        return json_response(await asyncio.to_thread(document))

    return web.get("/openapi.json", openapi)


def describe(routes: Sequence[Route], base_url: str) -> dict[str, Any]:
    used = [
        route.types[part] for route in routes for part in ("query", "body", "return") if part in route.types
    ]
    kinds = list(dict.fromkeys([ErrorResponse, *used]))
    found, components = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, components)
    for query in {route.types["query"] for route in routes if "query" in route.types}:
        del components[_name(schemas[query])]
    return {
        "openapi": "3.1.0",
        "info": {"title": "MCP Gateway", "version": __version__},
        "servers": [{"url": base_url}],
        "security": [{"bearer": []}, {"apiKey": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _operation(route: Route, schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[kind]}}}

    parameters: list[dict[str, Any]] = []
    if "id" in route.types:
        schema = {"type": "string", "pattern": f"^{route.id_pattern}$"}
        parameters.append({"name": "id", "in": "path", "required": True, "schema": schema})
    if "idempotency_key" in route.types:
        schema = {"type": "string"}
        parameters.append({"name": "Idempotency-Key", "in": "header", "required": True, "schema": schema})
    if "query" in route.types:
        fields = components[_name(schemas[route.types["query"]])]["properties"]
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    answer = {} if route.status == 204 else content(route.types["return"])
    needs = f" It needs the {' or '.join(route.roles)} role." if route.roles else ""
    operation = {
        "operationId": route.handler.__name__,
        "tags": [route.path.split("/")[2]],
        "description": (inspect.getdoc(route.handler) or "") + needs,
        "parameters": parameters,
        "responses": {
            str(route.status): {"description": HTTPStatus(route.status).phrase, **answer},
            "default": {"description": "A refusal. Its `code` is stable.", **content(ErrorResponse)},
        },
    }
    if (body := route.types.get("body")) is not None:
        required = bool(components[_name(schemas[body])].get("required"))
        operation["requestBody"] = {"required": required, **content(body)}
    return operation


def _name(reference: dict[str, str]) -> str:
    return reference["$ref"].rpartition("/")[2]
