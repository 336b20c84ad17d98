"""`mcp-gateway init`, `check` and `connect`."""

from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.access import DEFAULT_CONFIG
from gateway.cli.commands.options import Config, Json, MaybeConfig, Url
from gateway.cli.mcp_clients.snippets import ClientName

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
    offline: Annotated[
        bool,
        typer.Option(
            "--offline", help="Start and contact no server, not even to see whether it wants a sign-in."
        ),
    ] = False,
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
    toolset: Annotated[str | None, typer.Option(help="Only the tools of this toolset.")] = None,
    oauth: Annotated[
        bool | None,
        typer.Option(
            help="Sign in through the browser, with no key.", show_default="if the gateway has auth.oauth"
        ),
    ] = None,
    config: MaybeConfig = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Print the configuration that a client needs."""
    from gateway.cli.actions.connect import run_connect

    run_connect(client, upstream, toolset, oauth, config, url, json)
