"""`mcp-gateway init`, `check` and `connect`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.access import DEFAULT_CONFIG, DEFAULT_URL
from gateway.cli.commands.options import Config, Json, MaybeConfig, Url
from gateway.cli.mcp_clients.snippets import ClientName, snippet_for

app = typer.Typer()


@app.command()
def init(
    sources: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            help="Import the servers in a config file of Claude Desktop, Claude Code, Cursor, VS Code, "
            "Codex, Gemini CLI, Windsurf, Zed, opencode, Cline or Roo. Can be repeated.",
        ),
    ] = None,
    policy: Annotated[
        bool,
        typer.Option(
            "--policy",
            help="Add a policy.yaml that holds destructive calls for approval, "
            "and start the servers to show which tools those are.",
        ),
    ] = False,
    offline: Annotated[bool, typer.Option("--offline", help="Start and contact no server.")] = False,
    config: Annotated[Path, typer.Option("--config", "-c", help="The file to write.")] = DEFAULT_CONFIG,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    json: Json = False,
) -> None:
    """Write a small configuration file to start from."""
    from gateway.cli.actions.init import run_init

    run_init(config, sources or [], policy, force, json, offline)


@app.command()
def check(
    config: Config = DEFAULT_CONFIG,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds to wait for each upstream.")] = 60,
    json: Json = False,
) -> None:
    """Validate the configuration and policies, and try each upstream. Exits with 1 on a fault."""
    from gateway.cli.actions.check import run_check

    run_check(config, timeout, json)


@app.command()
def connect(
    client: Annotated[ClientName, typer.Argument(case_sensitive=False)],
    upstream: Annotated[str | None, typer.Option(help="Only this server, under its own tool names.")] = None,
    config: MaybeConfig = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Print the configuration that a client needs."""
    from gateway.cli.failures import one_line_errors
    from gateway.cli.output import print_json
    from gateway.settings.document import Invalid
    from gateway.settings.loader import load_server
    from gateway.settings.model import UPSTREAM_NAME
    from gateway.settings.section import web_url

    config = config or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None)
    with one_line_errors():
        server = load_server(config, os.environ) if config else None
    base, path = (server.base_url, server.path) if server else (DEFAULT_URL, "/mcp")
    if upstream is not None and not UPSTREAM_NAME.fullmatch(upstream):
        sys.exit("error: --upstream: give a name from `upstreams`")
    try:
        given = web_url(url or base)
    except Invalid as error:
        sys.exit(f"error: --url: {error}")
    endpoint = f"{given.origin()}{given.raw_path.rstrip('/').removesuffix(path)}{path}"
    endpoint += f"/{upstream}" if upstream else ""
    snippet = snippet_for(client, upstream or "gateway", endpoint)
    if json:
        print_json({"client": client, "url": endpoint, **snippet._asdict()})
        return
    print(f"Add this to {snippet.file}, in place of the servers that the gateway now has:\n", file=sys.stderr)
    print(snippet.text, flush=True)
    print(f"\n{snippet.then}", file=sys.stderr)
