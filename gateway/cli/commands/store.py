"""`mcp-gateway store`."""

from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.access import DEFAULT_CONFIG
from gateway.cli.commands.options import Config, Json

app = typer.Typer(no_args_is_help=True, help="Back up the store, or move it to another engine.")


@app.command("export")
def export_store(
    file: Annotated[Path, typer.Argument(help="A new file. It will hold secrets.")],
    config: Config = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Write everything in the configured store to a file."""
    from gateway.cli.actions.store import run_export

    run_export(config, file, json)


@app.command("import")
def import_store(
    file: Annotated[Path, typer.Argument(help="A file from `store export`.")],
    config: Config = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Fill the configured store, which must be empty, from a file."""
    from gateway.cli.actions.store import run_import

    run_import(config, file, json)
