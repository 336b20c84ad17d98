"""`mcp-gateway serve`, `schema` and `demo`."""

from enum import StrEnum

import typer

from gateway.cli.access import DEFAULT_CONFIG
from gateway.cli.commands.options import Config

app = typer.Typer()


class Demo(StrEnum):
    SHOP = "shop"
    CALENDAR = "calendar"


@app.command()
def serve(config: Config = DEFAULT_CONFIG) -> None:
    """Run the gateway. It reloads on SIGHUP and when its files change, and ends on SIGINT or SIGTERM."""
    from gateway.cli.actions.serve import run
    from gateway.cli.failures import one_line_errors

    with one_line_errors():
        run(config)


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
