"""The `mcp-gateway` command. Commands import what they need when they run, so that each starts quickly."""

import gc
import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gateway import __version__
from gateway.base.escaping import visible
from gateway.cli.commands import activity, approvals, handlers, keys, memory, policy, setup, triggers
from gateway.cli.commands.options import DEFAULT_CONFIG, Config, Json

# Python's default of 700 is less than an import makes or a few open calls hold, so it would trace
# those again and again.
YOUNG_OBJECTS = 20_000

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.registered_commands += [*setup.app.registered_commands, *activity.app.registered_commands]
store = typer.Typer(no_args_is_help=True, help="Back up the store, or move it to another engine.")
app.add_typer(store, name="store")
for group in (approvals, policy, keys, handlers, triggers, memory):
    app.add_typer(group.app, name=group.__name__.rpartition(".")[2])


class Demo(StrEnum):
    SHOP = "shop"
    CALENDAR = "calendar"


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"mcp-gateway {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """One authenticated, recorded URL in front of your MCP servers. Start with `init`."""


@app.command()
def serve(config: Config = DEFAULT_CONFIG) -> None:
    """Run the gateway. It reloads on SIGHUP and when its files change, and ends on SIGINT or SIGTERM."""
    from gateway.cli.actions.serve import run
    from gateway.cli.failures import one_line_errors

    with one_line_errors():
        run(config)


@store.command("export")
def export_store(
    file: Annotated[Path, typer.Argument(help="A new file. It will hold secrets.")],
    config: Config = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Write everything in the configured store to a file."""
    from gateway.cli.actions.store import run_export

    run_export(config, file, json)


@store.command("import")
def import_store(
    file: Annotated[Path, typer.Argument(help="A file from `store export`.")],
    config: Config = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Fill the configured store, which must be empty, from a file."""
    from gateway.cli.actions.store import run_import

    run_import(config, file, json)


@app.command()
def schema() -> None:
    """Print the configuration's JSON Schema. It is for an editor or a linter."""
    from gateway.cli.output import print_json
    from gateway.settings.reference import json_schema

    print_json(json_schema())


@app.command()
def demo(name: Demo) -> None:
    """Run an example MCP server. It uses standard input and output."""
    from gateway.demo import calendar, shop

    {Demo.SHOP: shop, Demo.CALENDAR: calendar}[name].SERVER.run()


def main() -> None:
    gc.set_threshold(YOUNG_OBJECTS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(prog_name="mcp-gateway", standalone_mode=False))
    except typer.TyperException as error:
        command = context.command_path if (context := getattr(error, "ctx", None)) else "mcp-gateway"
        if not (message := error.format_message()).startswith("Usage:"):  # the help, for no arguments
            message = f"error: {visible(' '.join(message.split()))} See: {command} --help"
        print(message, file=sys.stderr)
        sys.exit(error.exit_code)
