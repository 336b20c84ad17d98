import json

import pytest

from gateway.settings.auth import Auth, Issuer, OAuth, Roles
from tests.servers.identity_provider import AUDIENCE, CLIENT
from tests.support.cli import cli_process
from tests.support.oauth import OAUTH, signed_in_command_line


async def test_an_access_token_has_roles_only_with_the_scope_and_a_sign_in_always(serve, provider, visit):
    issuer = provider.settings(roles={"admin": ["finance"]}, role_scope="manage", login=CLIENT)
    gateway = await serve(auth=OAUTH | {"jwt": [issuer]})
    for scope, roles in [(None, []), ("mcp manager", []), ("mcp manage", ["admin"])]:
        who = await gateway.get("/v1/whoami", provider.jwt(scope=scope))
        assert (who["groups"], who["roles"]) == (["finance"], roles)

    by_token, by_provider = await visit(gateway, provider.jwt()), await visit(gateway)
    await by_provider.get("/sign-in/sso")
    for visitor, status, roles in [(by_token, 403, []), (by_provider, 200, ["admin"])]:
        assert (await visitor.get("/people")).status == status
        token = (await signed_in_command_line(gateway, visitor)).token
        assert (await gateway.get("/v1/whoami", token))["roles"] == roles


@pytest.mark.parametrize(
    ("issuer", "oauth", "warns"),
    [
        ({}, False, True),
        ({"role_scope": "manage"}, False, False),
        ({}, True, False),
        ({"roles": Roles()}, False, False),
        ({"issuer": "app", "secret": "s" * 32}, False, False),
    ],
)
def test_there_is_a_warning_where_mcp_clients_would_hold_roles(issuer, oauth, warns):
    usual = {"issuer": "https://id.example.com", "audience": AUDIENCE, "roles": Roles(approver=("leads",))}
    auth = Auth(jwt=(Issuer(**usual | issuer),), oauth=OAuth(enabled=oauth))
    assert any("role_scope" in warning for warning in auth.warnings()) == warns


@pytest.mark.parametrize(
    ("login", "faults"), [({}, 0), ({"client_secret": "wrong"}, 1), ({"client_id": "gatway"}, 1)]
)
@pytest.mark.slow
async def test_check_tries_the_client_of_the_sign_in(provider, tmp_path, login, faults):
    config = {"upstreams": {}, "auth": {"jwt": [provider.settings(login=CLIENT | login)]}}
    (tmp_path / "gateway.yaml").write_text(json.dumps(config | {"server": {"public_url": AUDIENCE}}))
    report = json.loads((await cli_process("check", "--json", cwd=tmp_path)).out)
    assert ["client_id or client_secret" in fault for fault in report["faults"]] == [True] * faults
    assert any("/mcp/mcp" in warning for warning in report["warnings"])


async def test_check_gives_that_warning(provider, tmp_path):
    config = {"upstreams": {}, "auth": {"jwt": [provider.settings(roles={"approver": ["leads"]})]}}
    (tmp_path / "gateway.yaml").write_text(json.dumps(config))
    (warning,) = [
        each
        for each in (await cli_process("check", "--json", cwd=tmp_path)).json["warnings"]
        if "jwt" in each
    ]
    assert "hold tokens with their people's roles" in warning
