"""`mcp-gateway login`, and the commands after it."""

import asyncio
import json
import re
import stat
import sys
from subprocess import PIPE

import pytest

from gateway.auth.oauth_server.codes import DEVICE_SECONDS
from gateway.cli.mcp_clients.snippets import ClientName
from gateway.cli.saved_logins import logins_file
from tests.support.cli import cli
from tests.support.harness import BOB, FAY, TOKENS
from tests.support.oauth import (
    DEVICE_GRANT,
    OAUTH,
    OAuthClient,
    answer_of,
    press,
    signed_in_command_line,
    status_with,
)
from tests.support.ports import free_port
from tests.support.wire import receipt_of


async def login(gateway, visitor, button="allow"):
    command = sys.executable, "-m", "gateway", "login", "--url", gateway.url
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    url = re.search(r"http\S+", (await process.stderr.readline()).decode())[0]
    page = (await answer_of(visitor.http.get(url))).text
    await press(visitor, url, button)
    out, err = await process.communicate()
    return process.returncode, (out + err).decode(), page


async def test_it_signs_in_as_the_person_and_keeps_that_fresh_until_logout(serve, puppet, visit, clock):
    rule = {"tools": ["up__echo"], "effect": "approve"}
    gateway = await serve({"up": await puppet("modern")}, [rule], auth=OAUTH, approvals={"hold": "1ms"})
    status, said, page = await login(gateway, await visit(gateway, FAY))
    assert status == 0 and "as fay. Roles: approver" in said
    assert "not an agent" in page and "approve and deny held calls" in page
    assert re.search(r"[A-Z]{4}-[A-Z]{4}", said)[0] in page
    assert stat.S_IMODE(logins_file().stat().st_mode) == 0o600

    held = receipt_of(await gateway.wire("modern", BOB).call("up__echo"))
    assert (await cli("approvals", "approve", held, "--json")).json["decided_by"] == "fay"
    saved = json.loads(logins_file().read_text())
    logins_file().write_text(json.dumps({gateway.url: saved[gateway.url] | {"expires_at": 0}}))
    clock.advance(3601)
    assert (await cli("whoami", "--json")).json["id"] == "fay"
    assert (await cli("whoami", "--json", "--key", BOB, "--url", gateway.url)).json["id"] == "bob"

    token = json.loads(logins_file().read_text())[gateway.url]["access_token"]
    assert (await cli("logout")).status == 0 and await status_with(gateway, token) == 401
    assert "mcp-gateway login" in (await cli("whoami", "--url", gateway.url)).err


async def test_a_denial_or_a_gateway_without_oauth_is_reported(serve, visit):
    gateway = await serve(auth=OAUTH)
    status, said, _ = await login(gateway, await visit(gateway, FAY), "deny")
    assert status == 1 and "was denied" in said and not logins_file().exists()
    await gateway.reconfigure(auth={"tokens": TOKENS})
    assert "auth.oauth.enabled" in (await cli("login", "--url", gateway.url)).err
    assert "must be https://" in (await cli("login", "--url", "http://mcp.example.com")).err


@pytest.mark.parametrize("expires_at", [0, 2**40])
async def test_a_sign_in_that_has_ended_says_what_to_do(serve, visit, expires_at):
    gateway = await serve(auth=OAUTH)
    client = await signed_in_command_line(gateway, await visit(gateway, FAY))
    logins_file().parent.mkdir(parents=True)
    saved = {"access_token": client.token, "refresh_token": client.refresh_token, "expires_at": expires_at}
    logins_file().write_text(json.dumps({gateway.url: saved}))
    await gateway.rest("POST", "/v1/people/fay/disable")
    assert "your sign-in has ended; run: mcp-gateway login" in (await cli("approvals", "list")).err


@pytest.mark.every_store
async def test_a_device_code_waits_works_once_and_expires(serve, visit, clock):
    gateway = await serve(auth=OAUTH)
    client, fay = OAuthClient(gateway, "mcp-gateway-cli"), await visit(gateway, FAY)
    first, second = [(await client.post("device")).json for _ in range(2)]

    async def poll(code):
        return (await client.post("token", grant_type=DEVICE_GRANT, device_code=code)).json.get("error")

    assert await poll(first["device_code"]) == "authorization_pending"
    await press(fay, f"{first['verification_uri']}?user_code={first['user_code'].lower().replace('-', '+')}")
    assert await poll(f"{first['user_code']}.guess") == "invalid_grant"
    assert [await poll(first["device_code"]) for _ in range(2)] == [None, "invalid_grant"]
    clock.advance(DEVICE_SECONDS + 1)
    assert await poll(second["device_code"]) == "expired_token"
    assert (await fay.get("/device", user_code=second["user_code"])).status == 404


async def test_it_has_the_roles_of_the_key_that_let_it_in_and_ends_with_that_key(serve, visit):
    gateway = await serve(auth=OAUTH)
    keys = [await gateway.mint(principal="carol", roles=[role]) for role in ("approver", "admin")]
    client = await signed_in_command_line(gateway, await visit(gateway, keys[0]["key"]))
    assert (await gateway.get("/v1/whoami", client.token))["roles"] == ["approver"]
    with pytest.raises(AssertionError, match="409"):
        await signed_in_command_line(gateway, await visit(gateway, client.token))
    await gateway.rest("DELETE", f"/v1/keys/{keys[0]['id']}")
    assert await status_with(gateway, client.token) == 401


@pytest.mark.parametrize("oauth", [True, False])
async def test_connect_leaves_the_key_out_when_the_gateway_signs_clients_in(serve, tmp_path, oauth):
    gateway = await serve(auth=OAUTH if oauth else {"tokens": TOKENS}, server={"port": free_port()})
    (tmp_path / "empty").mkdir()
    for source in (("-c", gateway.file), ("--url", gateway.url)):
        for client in ClientName:
            found = (await cli("connect", client, *source, "--json", cwd=tmp_path / "empty")).json
            is_code = client in (ClientName.OPENAI_AGENTS, ClientName.LANGCHAIN)
            assert ("key" in found["text"].lower()) == (is_code or not oauth), client
    assert (found["url"] == f"http://localhost:{gateway.port}/mcp") == oauth  # and not 127.0.0.1
    assert "KEY" in (await cli("connect", "cursor", "-c", gateway.file, "--no-oauth")).out
