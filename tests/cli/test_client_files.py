"""`init --from`, on each client's own forms."""

import json
import shlex

import pytest

from gateway.cli.actions.init import run_init
from gateway.settings.loader import load_settings

URL = "https://h.example.com/mcp"


@pytest.fixture
def imported(tmp_path, capsys, monkeypatch):
    """Takes files by their path under a made-up home folder."""
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        run_init(
            config := tmp_path / "out" / "gateway.yaml",
            [tmp_path / name for name in files],
            False,
            True,
            True,
            offline=True,
        )
        printed = capsys.readouterr().out
        assert "s3cret" not in printed + config.read_text()
        report = json.loads(printed)
        environment = {each["variable"]: f"<{each['variable']}>" for each in report["variables"]}
        return load_settings(config, environment).upstreams, "\n".join(report["notes"])

    return run


def test_gemini(imported, tmp_path):
    (tmp_path / ".gemini").mkdir()
    (tmp_path / ".gemini" / "mcp-server-enablement.json").write_text('{"paused": {"enabled": false}}')
    servers = {
        "web": {"httpUrl": URL, "headers": {"Authorization": "Bearer $WEB"}, "timeout": 30000},
        "own": {
            "command": "node",
            "args": ["./tools/a.mjs"],
            "env": {"PASSWORD": "s3cret$X"},
            "excludeTools": ["rm"],
        },
        "off": {"command": "x"},
        "Paused": {"command": "y"},
    }
    upstreams, notes = imported(
        {"app/.gemini/settings.json": {"mcpServers": servers, "mcp": {"excluded": ["off"]}}}
    )
    web, own = upstreams.values()
    assert (web.url, web.headers, web.timeout) == (URL, {"Authorization": "Bearer <WEB>"}, 30)
    assert (own.cwd, own.env) == (tmp_path / "app", {"PASSWORD": "<PASSWORD>"})
    assert "off is disabled" in notes and "Paused is disabled" in notes and "excludeTools" in notes


def test_codexs_variables_as_tables(imported):
    variables = '[{name = "A", source = "local"}, "B", {name = "C", source = "remote"}]'
    content = f'[mcp_servers.a]\ncommand = "x"\nenv_vars = {variables}'
    upstreams, notes = imported({".codex/config.toml": content})
    assert list(upstreams["a"].env) == ["A", "B"] and "the remote variable C" in notes


def test_restrictions_beside_the_servers_get_a_note(imported):
    _, notes = imported({"opencode.json": {"mcp": OPENCODE, "tools": {"a_*": False}}})
    assert "not carried over: tools" in notes


def test_a_file_for_every_project_has_no_workspace(imported):
    servers = {"a": {"command": "x", "args": ["${workspaceFolder}/docs"]}, "b": {"command": "./run"}}
    upstreams, notes = imported({"elsewhere/../.cursor/mcp.json": {"mcpServers": servers}})
    assert upstreams["a"].args == ("<WORKSPACE_FOLDER>/docs",)
    assert "a: its file is for every project" in notes and "b: it has a relative path" in notes


@pytest.mark.parametrize(
    ("words", "env", "protocol"),
    [
        (
            f"npx -y mcp-remote@latest {URL} 3334 --header Authorization:${{AUTH}}",
            {"AUTH": "Bearer s3cret"},
            "auto",
        ),
        (
            f"cmd /c npx mcp-remote --header 'Authorization: Bearer s3cret' {URL} --transport sse-only",
            {},
            "sse",
        ),
        (
            f"npx -p mcp-remote@0.1.3 mcp-remote {URL} --header 'Authorization: Bearer ${{T}}'",
            {"T": "s3cret"},
            "auto",
        ),
        (f"uvx mcp-proxy --transport streamablehttp -H Authorization 'Bearer s3cret' {URL}", {}, "auto"),
        (f"/opt/bin/mcp-proxy {URL}", {"API_ACCESS_TOKEN": "s3cret"}, "auto"),
        (f"npx -y supergateway --sse {URL} --oauth2Bearer s3cret", {}, "sse"),
    ],
)
def test_a_bridge_becomes_its_url(imported, words, env, protocol):
    command, *args = shlex.split(words)
    upstreams, notes = imported(
        {"a.json": {"mcpServers": {"a": {"command": command, "args": args, "env": env}}}}
    )
    found = upstreams["a"]
    assert (found.url, found.headers, found.protocol) == (
        URL,
        {"Authorization": "Bearer <A_TOKEN>"},
        protocol,
    )
    assert not notes


def test_a_bridge_that_does_more_or_runs_the_other_way(imported):
    servers = {
        "a": {"command": f"npx mcp-remote {URL} --ignore-tool delete"},
        "b": {"command": "uvx mcp-proxy --port 8080 some-server"},
    }
    upstreams, notes = imported({"a.json": {"mcpServers": servers}})
    assert "--ignore-tool" in notes and "through a browser" in notes and upstreams["b"].command == "uvx"


def test_a_password_after_a_letter_is_found_and_a_port_or_package_is_not(imported):
    kept = [
        "-p",
        "some-package",
        "server",
        "-p",
        "8080:80",
        "-p",
        "./data",
        "-t",
        "stdio",
        "-t",
        "mcp/image:1.20",
    ]
    args = [*kept, "-u", "app", "-p", "s3cret", "-t", "s3cret-77"]
    (only,) = imported({"a.json": {"mcpServers": {"a": {"command": "npx", "args": args}}}})[0].values()
    assert list(only.args) == [*kept, "-u", "app", "-p", "<A_PASSWORD>", "-t", "<A_TOKEN>"]


def test_one_name_in_two_files_keeps_both_with_their_own_secrets(imported):
    def file(path):
        return {"servers": {"db": {"url": URL + path, "headers": {"X-Key": "${input:key}"}}}}

    first, second = imported({"a.json": file("/a"), "b.json": file("/b")})[0].values()
    assert (first.url, second.url) == (f"{URL}/a", f"{URL}/b") and first.headers != second.headers


LOCAL = {"command": "run", "args": ["-v"], "env": {"TOKEN": "${env:T}"}}
REMOTE = {"url": URL, "headers": {"X-Key": "s3cret"}}
OPENCODE = {
    "a": {"type": "local", "command": ["run", "-v"], "environment": {"TOKEN": "{env:T}"}},
    "b": {"type": "remote", **REMOTE},
    "off": {"type": "local", "command": ["x"], "enabled": False},
}
BOTH = {"a": LOCAL, "b": REMOTE}


@pytest.mark.parametrize(
    ("name", "content", "is_projects"),
    [
        (
            ".codeium/windsurf/mcp_config.json",
            {"mcpServers": {"a": LOCAL, "b": {"serverUrl": URL, "headers": REMOTE["headers"]}}},
            False,
        ),
        (".config/zed/settings.json", {"context_servers": BOTH | {"extension": {"settings": {}}}}, False),
        (
            "app/.zed/settings.json",
            {
                "context_servers": BOTH
                | {"a": {"source": "custom", "command": {"path": "run", "args": ["-v"], "env": LOCAL["env"]}}}
            },
            True,
        ),
        ("app/opencode.jsonc", {"mcp": OPENCODE}, True),
        (".config/opencode/opencode.json", {"mcp": {"servers": OPENCODE}}, False),
        (
            "cline_mcp_settings.json",
            {"mcpServers": {name: {"transport": each} for name, each in BOTH.items()}},
            False,
        ),
        ("app/a.code-workspace", {"settings": {"mcp": {"servers": BOTH}}}, True),
        (
            "app/.devcontainer/devcontainer.json",
            {"customizations": {"vscode": {"mcp": {"servers": BOTH}}}},
            True,
        ),
        ("app/.mcp.json", BOTH, True),
    ],
)
def test_each_clients_layout(imported, tmp_path, name, content, is_projects):
    local, remote = imported({name: content})[0].values()
    assert (local.command, local.args, local.env) == ("run", ("-v",), {"TOKEN": "<T>"})
    assert (remote.url, remote.headers) == (URL, {"X-Key": "<B_X_KEY>"})
    assert local.cwd == tmp_path / ("app" if is_projects else "out")


def test_a_value_that_opencode_reads_from_a_file_is_still_read_from_there(imported, tmp_path):
    (tmp_path / "token.txt").write_text("s3cret\n")
    entry = {"type": "local", "command": ["run"], "environment": {"TOKEN": "{file:token.txt}"}}
    other = {"mcpServers": {"b": {"command": "run", "env": {"NOTE": "${file:token.txt}"}}}}
    upstreams, _ = imported({"opencode.json": {"mcp": {"a": entry}}, "other.json": other})
    assert (upstreams["a"].env, upstreams["b"].env) == ({"TOKEN": "s3cret"}, {"NOTE": "${file:token.txt}"})
