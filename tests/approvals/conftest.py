import pytest

RULE = {
    "name": "big",
    "tools": ["up__echo"],
    "when": "args.n > 0",
    "effect": "approve",
    "reason": "It is big.",
}


@pytest.fixture
def serve_with_approval(serve, puppet):
    """A gateway that holds `up__echo` when n is above 0. Its `runs()` are the arguments that got through."""

    async def start(upstream=None, approvals=None, **rule):
        upstream = upstream or await puppet("modern")
        gateway = await serve({"up": upstream}, [RULE | rule], approvals={"hold": "1ms", **(approvals or {})})
        gateway.server = upstream
        gateway.runs = lambda: [turn.params["arguments"] for turn in upstream.seen("tools/call")]
        return gateway

    return start
