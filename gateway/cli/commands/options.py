"""The options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.access import DEFAULT_URL

Config = Annotated[Path, typer.Option("--config", "-c", help="The configuration file.")]
MaybeConfig = Annotated[
    Path | None, typer.Option("--config", "-c", help="The gateway's configuration file.", show_default=False)
]
Url = Annotated[
    str | None,
    typer.Option(
        envvar="MCP_GATEWAY_URL",
        help="The running gateway.",
        show_default=f"that of --config or of your last login, or {DEFAULT_URL}",
    ),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--key", "--token", envvar="MCP_GATEWAY_KEY", help="Your key or token, if you have not run `login`."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Limit = Annotated[int, typer.Option(min=1, help="The most to show.")]
