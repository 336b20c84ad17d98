"""The `mcp-gateway` command. Commands import what they need when they run, so that each starts quickly."""

import gc
import io
import sys
from typing import Annotated, NoReturn

import typer

from gateway import __version__
from gateway.base.escaping import visible
from gateway.cli.commands import (
    activity,
    approvals,
    audit,
    budgets,
    connections,
    handlers,
    keys,
    labels,
    login,
    memory,
    people,
    policy,
    serve,
    setup,
    store,
    tools,
    triggers,
)

# Python's default of 700 is less than an import makes or a few open calls hold, so it would trace
# those again and again.
YOUNG_OBJECTS = 20_000

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for module in (setup, login, activity, audit, budgets, serve):
    app.registered_commands += module.app.registered_commands
for group in (store, approvals, tools, policy, labels, people, keys, connections, handlers, triggers, memory):
    app.add_typer(group.app, name=group.__name__.rpartition(".")[2])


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


def main() -> None:
    gc.set_threshold(YOUNG_OBJECTS)
    run(sys.argv[1:])


def run(arguments: list[str]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(arguments, prog_name="mcp-gateway", standalone_mode=False))
    except typer.Abort:
        sys.exit("Nothing was done.")
    except typer.TyperException as error:
        command = context.command_path if (context := getattr(error, "ctx", None)) else "mcp-gateway"
        if not (message := error.format_message()).startswith("Usage:"):  # the help, for no arguments
            message = f"error: {visible(' '.join(message.split()))} See: {command} --help"
        print(message, file=sys.stderr)
        sys.exit(error.exit_code)
