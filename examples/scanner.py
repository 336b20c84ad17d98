"""A guard's scanning service: it blocks a well-known injection, and strips HTML comments from results.

    SCANNER_TOKEN=... python examples/scanner.py 8081

    guards:
      - name: scanner
        tools: ["web__*"]
        url: http://127.0.0.1:8081/check
        headers: {Authorization: "Bearer ${SCANNER_TOKEN}"}

A real one would ask a classifier. docs/guards.md describes the request and the answer.
"""

import hmac
import json
import os
import re
import sys

from aiohttp import web

TOKEN = os.environ.get("SCANNER_TOKEN") or sys.exit("Set SCANNER_TOKEN to what the gateway will send.")


def without_comments(value):
    if isinstance(value, dict):
        return {key: without_comments(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_comments(each) for each in value]
    return re.sub(r"(?s)<!--.*?(?:-->|$)", "", value) if isinstance(value, str) else value


async def check(request: web.Request) -> web.Response:
    if not hmac.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {TOKEN}".encode()):
        return web.Response(status=401)
    asked = await request.json()
    key = "arguments" if asked["check"] == "arguments" else "result"
    cleaned = without_comments(asked[key])  # first, since a comment could split the phrase
    if "ignore all previous instructions" in json.dumps(cleaned).lower():
        return web.json_response({"action": "block", "reason": "It looks like a prompt injection."})
    if cleaned != asked[key]:
        return web.json_response({"action": "replace", key: cleaned})
    return web.json_response({"action": "allow"})


app = web.Application(client_max_size=64 << 20)
app.router.add_post("/check", check)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8081, print=None)
