import ast
import json
import tomllib

import pytest

from gateway.cli.actions.init import run_init
from gateway.cli.mcp_clients.importer import Importer
from gateway.cli.mcp_clients.snippets import ClientName, snippet_for
from gateway.settings.document import ConfigError
from gateway.settings.loader import load_settings
from gateway.settings.model import ApprovalSettings
from gateway.settings.upstream import UpstreamSettings
from tests.servers.puppet import tool
from tests.support.cli import cli, cli_process

CLAUDE = {
    "mcpServers": {
        "GitHub (work)": {
            "command": "npx",
            "args": ["-y", "@scope/server-github"],
            "env": {"TOKEN": "s3cret-1", "PORT": 80},
        },
        "github (Work)": {"command": "npx", "env": {"TOKEN": "s3cret-2", "KEY_FILE": "/etc/key.pem"}},
        "memory": {
            "command": "run",
            "args": ["--api-key", "s3cret-3", "--password=s3cret-4", "a: b", "007", "${"],
        },
        "db": {
            "command": "run",
            "args": ["postgres://app:s3cret-5@db/shop?sslmode=require", "-e", "DB_PASS=s3cret-6"],
        },
        "bridge": {"command": "npx", "args": ["--header", "Authorization: Bearer s3cret-7"]},
        "hosted": {
            "type": "sse",
            "url": "https://h.example.com/s/s3cret8aB3dE5fG7hJ9kL1mN/sse?api_key=s3cret-9&v=2",
        },
        "日本語": {
            "url": "https://h.example.com/mcp",
            "headers": {"Authorization": "Bearer s3cret-10", "X-Team": "a"},
        },
    }
}
VSCODE = """\ufeff// My servers\r
{"inputs": [{"id": "api-key"}], /* "servers": none */\r
 "servers": {\r
  "Docs": {"type": "HTTP", "url": "https://d.example.com//mcp", "headers": {"X-Key": "${input:api-key}", "Accept": "x"},},\r
  "local": {"command": "python", "args": ["server.py", "${workspaceFolder}/data", "${env:MODE}"], "envFile": ".env"},\r
  "off": {"command": "x", "disabled": true}, "broken": {"args": []}, "odd": 7,\r
  "self": {"url": "http://localhost:3000/mcp"},\r
 },}"""  # noqa: E501
CODEX = """
model = "any"
[mcp_servers.figma]
url = "https://f.example.com/mcp"
bearer_token_env_var = "FIGMA"
env_http_headers = {X-Org = "ORG"}
tool_timeout_sec = 90
[mcp_servers.shell]
command = "sh"
env_vars = ["PROXY"]
"""


def imported(folder, capsys, name, content):
    source = folder / name
    source.parent.mkdir(exist_ok=True)
    source.write_bytes(content.encode())
    run_init(folder / "gateway.yaml", [source], False, False, True, offline=True)
    printed = capsys.readouterr().out
    assert "s3cret" not in printed + (folder / "gateway.yaml").read_text()
    report = json.loads(printed)
    environment = {each["variable"]: f"<{each['variable']}>" for each in report["variables"]}
    return load_settings(folder / "gateway.yaml", environment).upstreams, report["notes"]


def test_names_become_legal_and_secrets_become_variables(tmp_path, capsys):
    upstreams, notes = imported(tmp_path, capsys, "claude_desktop_config.json", json.dumps(CLAUDE))
    first, second, memory, db, bridge, hosted, remote = upstreams.values()
    assert list(upstreams) == [
        "github-work",
        "github-work-2",
        "memory-server",
        "db",
        "bridge",
        "hosted",
        "server",
    ]
    assert (first.args, first.env) == (("-y", "@scope/server-github"), {"TOKEN": "<TOKEN>", "PORT": "80"})
    assert second.env == {"TOKEN": "<GITHUB_WORK_TOKEN>", "KEY_FILE": "/etc/key.pem"}
    assert memory.args[1:] == (
        "<MEMORY_SERVER_API_KEY>",
        "--password=<MEMORY_SERVER_PASSWORD>",
        "a: b",
        "007",
        "${",
    )
    assert db.args[::2] == ("postgres://app:<DB_PASSWORD>@db/shop?sslmode=require", "DB_PASS=<DB_DB_PASS>")
    assert bridge.args[1] == "Authorization: Bearer <BRIDGE_TOKEN>"
    assert hosted.url == "https://h.example.com/s/<HOSTED_SECRET>/sse?api_key=<HOSTED_API_KEY>&v=2"
    assert remote.headers == {"Authorization": "Bearer <SERVER_TOKEN>", "X-Team": "a"}
    assert hosted.protocol == "sse" and not notes


def test_vs_code_is_read_as_people_write_it_and_what_is_left_out_is_named(tmp_path, capsys):
    upstreams, notes = imported(tmp_path, capsys, ".vscode/mcp.json", VSCODE)
    docs, local = upstreams.values()
    assert (docs.url, docs.headers) == ("https://d.example.com//mcp", {"X-Key": "<API_KEY>"})
    assert (local.args, local.cwd) == (("server.py", f"{tmp_path}/data", "<MODE>"), tmp_path)
    assert [note.split()[0] for note in notes] == ["local:", "off", "broken", "odd", "self"]
    assert "envFile" in notes[0] and "  # off:" in (tmp_path / "gateway.yaml").read_text()


@pytest.mark.parametrize(
    "server",
    [
        {
            "command": "sh",
            "args": ["-c", ". ~/.env && API_KEY=s3cret npx foo --dir ${HOME}/x --token s3cret2"],
        },
        {"command": "x", "env": {"DB": "postgres://u:s3cret@${HOST}/db", "H": "Bearer ${TOKEN:-s3cret}"}},
        {"command": "x", "env": {"API_KEY": "${DK:-s3cret}", "ORACLE": "scott/s3cret@db:1521/x"}},
        {"command": "x", "args": ["-uroot", "-ps3cret9", "-u", "admin:s3cret"]},
        {"command": "/usr/local/bin/npx -y foo --api-key=s3cret"},
        {"command": """npx foo --config '{"apiKey": "s3cret"}'"""},
        {"command": "x", "args": ["Server=db;User Id=sa;Password=s3cret;", "--env=MY_KEY=s3cret2"]},
        {"command": "x", "env": {"A": "Uid=a;Pwd=s3cret;", "B": "Name=a;AccountKey=s3cret/+==;X=1"}},
        {"command": "x", "env": {"BOT": "123456:AAs3cretAAbbCCdd11ee22ff", "G": "ghp_s3cretAAAAbbbbCCCC"}},
        {"command": "x", "args": ["https://s3cret1a2b3c4d5e6f7a8b9c0d@h.example.com/a.git"]},
    ],
)
def test_a_secret_inside_other_text_is_found(tmp_path, capsys, server):
    assert imported(tmp_path, capsys, "a.json", json.dumps({"mcpServers": {"a": server}}))[0]


def test_ordinary_values_stay_as_they_are(tmp_path, capsys):
    env = {
        "MAX_TOKENS": "4096",
        "AUTH_TYPE": "oauth",
        "JIRA_PROJECT_KEY": "ENG",
        "TOKEN_URL": "https://id.example.com/oauth2/token",
        "MODEL": "gpt-4o-mini-2024-07-18",
        "GOOGLE_APPLICATION_CREDENTIALS": "C:\\Users\\me\\creds.json",
        "AUTH_HEADER": "Bearer s3cret",
    }
    args = ["--max-tokens", "4000", "--no-auth", "stdio", "for f in *; do echo ${f}; done"]
    args += ["mcp-remote@0.1.29", "--header", "Authorization:${AUTH_HEADER}", "/srv/2024-reports-q1a/x"]
    args += [
        "--sort-key",
        "name",
        "--secret-name",
        "prod-db",
        "-u",
        "1000:1000",
        "mcp/x@sha256:" + "9f86d0" * 10,
    ]
    content = json.dumps({"mcpServers": {"a": {"command": "/My Apps/run", "args": args, "env": env}}})
    (only,) = imported(tmp_path, capsys, ".mcp.json", content)[0].values()
    assert (only.command, list(only.args), only.cwd) == ("/My Apps/run", args, tmp_path)
    assert only.env == env | {"AUTH_HEADER": "Bearer <AUTH_HEADER>"}


def test_codex(tmp_path, capsys):
    figma, shell = imported(tmp_path, capsys, "config.toml", CODEX)[0].values()
    assert (figma.headers, figma.timeout) == ({"X-Org": "<ORG>", "Authorization": "Bearer <FIGMA>"}, 90)
    assert shell.env == {"PROXY": ""}


def test_claude_codes_projects_are_searched_and_a_repeat_counts_once(tmp_path, capsys):
    servers = {"mcpServers": {"a": {"command": "npx -y some-server", "env": {"LEVEL": "${LEVEL:-info}"}}}}
    off = {"mcpServers": {"b": {"command": "x"}}, "disabledMcpServers": ["b"]}
    content = json.dumps({"projects": {"/one": servers, "/two": servers, "/three": off}})
    (only,) = imported(tmp_path, capsys, ".claude.json", content)[0].values()
    assert (only.command, only.args, only.env) == ("npx", ("-y", "some-server"), {"LEVEL": "info"})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'{"mcpServers": {\n"a": {"env": {"K": "s3cret"}\n"b": 1}}', r"a.json:3: not valid JSON"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.json", b"", "not valid JSON"),
        ("a.json", "{}".encode("utf-16"), "save it as UTF-8"),
        ("a.json", b"[]", "has no servers"),
        ("a.toml", b"[mcp_servers.a]\ncommand = s3cret", "not valid TOML.*line 2"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=cause) as refusal:
        Importer().read(tmp_path / name)
    assert "s3cret" not in str(refusal.value)


async def test_the_starters_policy_is_shown_by_the_tools_that_it_would_hold(tmp_path, puppet):
    up = await puppet("legacy", [tool("look", annotations={"readOnlyHint": True}), tool("bare")])
    servers = {
        "crm": {"url": up.url, "headers": {"X-Api-Key": "s3cret-1"}},
        "later": {"url": up.url + "/later", "headers": {"X-Api-Key": "${env:NOT_SET_YET}"}},
    }
    (tmp_path / "a.json").write_text(json.dumps({"mcpServers": servers}))
    assert (await cli("init", "--from", "a.json", "--policy", "--offline", cwd=tmp_path)).status == 0
    assert not up.turns
    ran = await cli("init", "--from", "a.json", "--policy", "--force", cwd=tmp_path)
    assert (
        "holds 1 of 2 tools" in ran.out and "crm, 1 of 2: bare" in ran.out and "later gave no list" in ran.err
    )
    assert {turn.headers["X-Api-Key"] for turn in up.turns} == {
        "s3cret-1"
    } and "s3cret" not in ran.out + ran.err


async def test_the_starter_passes_its_check_and_is_never_overwritten_silently(tmp_path):
    assert (await cli("init", "--policy", cwd=tmp_path)).status == 0
    auth = load_settings(tmp_path / "gateway.yaml", {}).auth
    assert auth.oauth.enabled and auth.personal_keys.enabled
    report = (await cli_process("check", "--json", cwd=tmp_path)).json
    assert report["ok"] and "refund" in report["upstreams"][0]["held"] and not (tmp_path / "data").exists()
    (tmp_path / "gateway.yaml").write_text("server: {port: 4000}\nsecret: ${UNSET}")
    again = await cli("init", cwd=tmp_path)
    assert again.status == 1 and "--force" in again.err
    connected = await cli("connect", "Cursor", cwd=tmp_path)
    assert connected.json["mcpServers"]["gateway"]["url"] == "http://localhost:4000/mcp"


@pytest.mark.parametrize("client", [ClientName.OPENAI_AGENTS, ClientName.LANGCHAIN])
def test_a_snippet_for_an_agent_is_python_that_outwaits_a_held_call(client):
    tree = ast.parse(snippet_for(client, "gateway", 'https://mcp.example.com/"mcp').text)
    values = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    longest = UpstreamSettings(command="x").timeout + ApprovalSettings().hold
    assert 'https://mcp.example.com/"mcp' in values and max(v for v in values if type(v) is int) > longest


@pytest.mark.parametrize("client", sorted(set(ClientName) - {ClientName.OPENAI_AGENTS, ClientName.LANGCHAIN}))
def test_each_snippet_is_a_configuration_that_names_the_gateway(tmp_path, client):
    text, toml = snippet_for(client, "gateway", "https://mcp.example.com/mcp").text, client == "codex"
    (tomllib if toml else json).loads(text)
    (file := tmp_path / ("a.toml" if toml else "a.json")).write_text(text)
    (importer := Importer()).read(file)
    settings = json.dumps(importer.servers["gateway"].settings)
    assert "https://mcp.example.com/mcp" in settings and "Bearer ${" in settings
