"""`mcp-gateway memory`."""

from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, MaybeConfig, Url

app = typer.Typer(
    no_args_is_help=True,
    help="Move memories as JSON lines.\n\nWith --key through the gateway, or with -c on its store.",
)


@app.command("export")
def export_memories(
    file: Annotated[Path | None, typer.Argument(help="A new file.", show_default="standard output")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Write the memories that you may see, one on each line."""
    from gateway.cli.actions.memory import run_export

    run_export(GatewayAccess(config, url, key, on_store=True), file, owner, json)


@app.command("import")
def import_memories(
    file: Annotated[Path, typer.Argument(help='From `memory export`, or lines such as {"memory": "..."}.')],
    owner: Annotated[str | None, typer.Option(help="For lines that name none.")] = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Add the memories in a file, skipping those that are there already. Needs an admin."""
    from gateway.cli.actions.memory import run_import

    run_import(GatewayAccess(config, url, key, on_store=True), file, owner, json)
