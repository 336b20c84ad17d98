"""What an operator writes, and how `check` and `init --from` help with that."""

import io
import json

import pytest
from ruamel.yaml import YAML

from gateway.settings.document import ConfigError
from gateway.settings.loader import load_settings
from tests.support.cli import cli, cli_process
from tests.support.connections import by_oauth, by_token, whoami
from tests.support.harness import ALICE

URL = "https://mcp.example.com/mcp"


@pytest.mark.parametrize(
    ("upstream", "said"),
    [
        ({"url": URL, "connect": {}}, "needs `oauth: {}`"),
        ({"url": URL, "connect": {"token": {"env": "T"}}}, "use `header`"),
        ({"url": URL, "connect": {"token": {"format": "Bearer"}}}, "with {token} in it"),
        ({"url": URL, "connect": {"token": {"header": "Accept"}}}, "not a header that a token can go in"),
        (
            {"url": URL, "headers": {"authorization": "a"}, "connect": {"oauth": {}}},
            "has that credential too",
        ),
        ({"url": URL, "connect": {"oauth": {"client_secret": "s"}}}, "needs 'client_id'"),
        ({"url": URL, "connect": {"oauth": {"token_url": "http://id.example.com/t"}}}, "must be https://"),
        ({"url": URL, "connect": {"oauth": {"allow_networks": ["inside"]}}}, "write a CIDR"),
        ({"command": "x", "connect": {"oauth": {}}}, "takes only `token"),
        ({"command": "x", "env": {"T": "a"}, "connect": {"token": {"env": "T"}}}, "is set by `connect`"),
        (
            {"command": "x", "isolation": "shared", "connect": {"token": {"env": "T"}}},
            "cannot share a process",
        ),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(tmp_path, upstream, said):
    (file := tmp_path / "gateway.yaml").write_text(json.dumps({"upstreams": {"up": upstream}}))
    with pytest.raises(ConfigError) as refusal:
        load_settings(file, {})
    assert said in str(refusal.value) and "upstreams.up" in str(refusal.value)


def test_help_may_have_commas_even_inside_braces(tmp_path):
    upstream = "upstreams: {up: {command: x, connect: {token: {help: Go to Settings, API, New, env: T%s}}}}"
    (file := tmp_path / "gateway.yaml").write_text(upstream % "")
    assert load_settings(file, {}).upstreams["up"].connect.token.help == "Go to Settings, API, New"
    file.write_text(upstream % ", U")
    with pytest.raises(ConfigError, match="U: unknown key"):
        load_settings(file, {})


async def test_check_prints_the_lines_to_add_and_tries_those_that_are_there(tmp_path, hosted, authorizer):
    oauth, plain = await hosted(), await hosted("legacy")
    plain.metadata.clear()
    upstreams = {
        "notes": {"url": oauth.url},
        "tickets": {"url": plain.url},
        "wrong-key": {"url": plain.url, "headers": {"Authorization": "Bearer wrong"}},
        "ready": by_oauth(oauth),
        "fenced": by_oauth(oauth, allow_networks=[]),
    }
    (tmp_path / "gateway.yaml").write_text(json.dumps({"upstreams": upstreams}))
    ran = await cli_process("check", cwd=tmp_path)
    added = [YAML().load(part) for part in ran.out.split("\n\n") if part.startswith("  upstreams:")]
    assert added == [
        {"upstreams": {"notes": {"connect": {"oauth": {}}}}},
        {"upstreams": {"tickets": {"connect": {"token": {}}}}},
    ]
    assert (
        "fault: fenced: nobody can connect" in ran.out
        and "fault: ready" not in ran.out
        and "has 4 faults" in ran.out
    )
    assert not authorizer.registered


async def test_init_writes_connect_where_a_probe_or_the_file_shows_the_need(tmp_path, hosted, puppet):
    wanting, free = await hosted(), await puppet("modern")
    cursor = {"CLIENT_ID": "abc", "CLIENT_SECRET": "s3cret-value", "scopes": ["read"]}
    servers = {
        "probed": {"url": wanting.url},
        "bridged": {"command": "npx", "args": ["mcp-remote", wanting.url]},
        "free": {"url": free.url},
        "keyed": {"url": wanting.url, "headers": {"Authorization": "Bearer s3cret"}, "oauth": {}},
        "cursor": {"url": free.url, "auth": cursor},
        "gemini": {"httpUrl": free.url, "oauth": {"enabled": True}},
        "opencode": {"url": free.url, "oauth": False},
        "flagged": {"command": "npx", "args": ["mcp-remote", free.url, "--auth-timeout", "60"]},
    }
    (tmp_path / "a.json").write_text(json.dumps({"mcpServers": servers}))
    offline = (await cli("init", "--from", "a.json", "--offline", "--json", cwd=tmp_path)).json
    assert offline["connect"] == ["cursor", "gemini", "flagged"] and not wanting.turned_away
    report = (await cli("init", "--from", "a.json", "--force", "--json", cwd=tmp_path)).json
    assert report["connect"] == ["probed", "bridged", "cursor", "gemini", "flagged"]
    assert "through a browser" in str(offline["notes"]) and "through a browser" not in str(report["notes"])
    assert "s3cret" not in (tmp_path / "gateway.yaml").read_text()
    variables = {each["variable"]: "set" for each in report["variables"]}
    oauth = load_settings(tmp_path / "gateway.yaml", variables).upstreams["cursor"].connect.oauth
    assert (oauth.client_id, oauth.client_secret, oauth.scopes) == ("abc", "set", ("read",))


async def test_the_command_line_takes_a_token_from_its_input(serve, hosted, monkeypatch):
    (server := await hosted()).pasted = {"Bearer abc": "ada"}
    gateway = await serve({"up": by_token(server)})
    for typed, status in (("wrong", 1), ("\ufeffabc\r\n", 0)):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert (await gateway.cli("connections", "set", "up", token=ALICE)).status == status
    assert "up\talice\tconnected" in (await gateway.cli("connections", "list", token=ALICE)).out
    assert await whoami(await gateway.connect("modern")) == "ada"
