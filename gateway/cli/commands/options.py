"""The options that commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_CONFIG = Path("gateway.yaml")
DEFAULT_URL = "http://localhost:3000"

Config = Annotated[Path, typer.Option("--config", "-c", help="The configuration file.")]
MaybeConfig = Annotated[
    Path | None, typer.Option("--config", "-c", help="The gateway's configuration file.", show_default=False)
]
Url = Annotated[
    str | None,
    typer.Option(
        envvar="MCP_GATEWAY_URL",
        help="The running gateway.",
        show_default=f"that of --config, or {DEFAULT_URL}",
    ),
]
Key = Annotated[
    str | None, typer.Option("--key", "--token", envvar="MCP_GATEWAY_KEY", help="Your key or token.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Limit = Annotated[int, typer.Option(min=1, help="The most to show.")]


@dataclass(frozen=True)
class Connection:
    """Where a command finds the gateway."""

    config: Path | None
    url: str | None
    key: str | None
    on_store: bool = False  # whether it can do without a running one

    def show(self, as_json: bool, route: str, record_id: str | None = None, body: object = None) -> None:
        from gateway.cli.api_client import run
        from gateway.cli.output import print_record

        answer = run(self, lambda client: client.call(route, record_id, body))
        print_record(answer or {"removed": record_id}, as_json)

    def list(self, as_json: bool, route: str, columns: tuple[str, ...], limit: int, **query: object) -> None:
        from gateway.cli.api_client import run
        from gateway.cli.output import print_rows

        rows = run(self, lambda client: client.first(limit, route, **query))
        print_rows(rows, columns, as_json, "There are none.")
