"""A server that notes each thing it does in a file, before doing it. Arguments: ERA PORT FILE."""

import asyncio
import json
import random
import sys
import time
from pathlib import Path

from aiohttp import web

from tests.servers.puppet import Puppet, text, tool

TOOLS = ("plain", "ask", "pay", "held", "held_ask")
QUESTION = {
    "message": "Which number?",
    "requestedSchema": {"type": "object", "properties": {"n": {"type": "integer"}}},
}


def serve(era, port, ledger):
    async def act(turn, step, **more):
        line = {
            "tool": turn.params["name"],
            "step": step,
            "time": time.time(),
            **turn.params["arguments"],
            **more,
        }
        ledger.write(json.dumps(line).encode() + b"\n")
        await asyncio.sleep(random.uniform(0, 0.3))

    async def call(turn):
        answer = turn.params.get("inputResponses", {}).get("number")
        if answer is None:
            await act(turn, "called")
        if not turn.params["name"].endswith("ask"):
            return text("done")
        if answer is None and era == "modern":
            question = {"method": "elicitation/create", "params": QUESTION}
            return {"resultType": "input_required", "inputRequests": {"number": question}}
        answer = answer or (await turn.ask("elicitation/create", **QUESTION)).get("result", {})
        await act(turn, "answered", answer=answer.get("content", {}).get("n"))
        return text("done")

    puppet = Puppet(None, era, [tool(name) for name in TOOLS])
    puppet.on["tools/call"] = call
    web.run_app(puppet.application(), host="127.0.0.1", port=port, print=None, handler_cancellation=True)


if __name__ == "__main__":
    with Path(sys.argv[3]).open("ab", buffering=0) as file:
        serve(sys.argv[1], int(sys.argv[2]), file)
