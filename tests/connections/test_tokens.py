"""Where a token goes, and where it never does."""

import json

import pytest

from tests.servers.puppet import Failure, text
from tests.support.connections import (
    TOKEN_OF,
    by_token,
    child,
    paste,
    status_of,
    whoami,
)
from tests.support.harness import ADMIN, ALICE
from tests.support.wire import outcome_of


async def test_a_token_goes_in_the_header_that_the_operator_names(serve, hosted):
    server = await hosted(header="X-Api-Key")
    server.pasted["key=abc"] = "ada"
    gateway = await serve({"up": by_token(server, header="x-api-key", format="key={token}")})
    await paste(gateway, ALICE, "abc")
    assert await whoami(await gateway.connect("modern")) == "ada"
    assert "Authorization" not in server.seen("tools/call")[0].headers


@pytest.mark.every_store
async def test_a_token_that_the_server_repeats_reaches_no_client_log_event_admin_or_export(
    serve, hosted, logs, tmp_path, visit
):
    secret, server = 'qzx/9f3"Kd81-plain', await hosted("legacy")
    server.pasted[f"Bearer {secret}"] = "ada"
    leaky = "import os, sys; print('using', os.environ['T'], file=sys.stderr); print(os.environ['T'])"
    crashing = {"command": "python", "args": ["-c", leaky], "connect": {"token": {"env": "T"}}}
    gateway = await serve(
        {"up": by_token(server), "child": child(), "crash": crashing}, activity={"arguments": "full"}
    )

    async def repeat(turn):
        said = turn.headers["Authorization"]
        if turn.params["name"] == "edit":
            raise Failure(-32000, f"bad {said}", seen=said)
        await turn.send(
            method="notifications/progress", params={"progress": 1, "message": said, **turn.params["_meta"]}
        )
        return text(said, isError=True)

    server.on["tools/call"] = repeat
    seen = [await paste(gateway, ALICE, secret, name) for name in ("up", "child", "crash")]
    client = await gateway.connect("modern")
    for name in ("up__whoami", "up__edit", "child__env", "crash__any"):
        seen += await (await client.send("tools/call", {"name": name, "_meta": {"progressToken": 1}})).rest()
    assert (
        json.dumps(seen).count("[redacted]") == 6 and outcome_of(seen[-1]["result"]) == "upstream_unavailable"
    )
    for path in ("activity", "audit", "upstreams", "connections/up", "connections?principal=alice"):
        seen.append((await gateway.rest("GET", f"/v1/{path}"))[1])
    seen += [(await (await visit(gateway, key)).get("/connect/up")).text for key in (ADMIN, ALICE)]
    assert (await gateway.cli("store", "export", "-c", gateway.file, tmp_path / "all.jsonl")).status == 0
    assert any(line.get("text") == "using [redacted]" for line in logs)
    assert "Kd81" not in f"{seen} {logs} {(tmp_path / 'all.jsonl').read_text()}"


@pytest.mark.every_store
async def test_a_changed_destination_inherits_no_token_and_any_other_change_keeps_it(pasting, hosted, serve):
    gateway, server = await pasting()
    (elsewhere := await hosted()).pasted = server.pasted
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    client = await gateway.connect("modern")
    for upstream, account, status in (
        (by_token(server, help="New words") | {"timeout": "9s"}, "ada", "connected"),
        (by_token(elsewhere), "connection_required", "obsolete"),
        (child(), "connection_required", "obsolete"),
        (by_token(server, "admin"), "connection_required", "not_connected"),
        (by_token(server), "ada", "connected"),
    ):
        await gateway.reconfigure(upstreams={"up": upstream})
        assert (await whoami(client), await status_of(gateway)) == (account, status)
    assert not elsewhere.turns
    await gateway.stop()
    gateway = await serve({"up": by_token(server), "twin": by_token(server)})
    client = await gateway.connect("modern")
    assert [await whoami(client), await whoami(client, "twin__whoami")] == ["ada", "connection_required"]
    await gateway.reconfigure(upstreams={})
    assert await status_of(gateway) == "obsolete"
    assert (await gateway.rest("DELETE", "/v1/connections/up", ALICE))[0] == 204
