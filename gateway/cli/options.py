"""The options that commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_CONFIG = Path("gateway.yaml")

Config = Annotated[Path, typer.Option("--config", "-c", help="The configuration file.")]
MaybeConfig = Annotated[
    Path | None, typer.Option("--config", "-c", help="The gateway's configuration file.", show_default=False)
]
Url = Annotated[
    str | None,
    typer.Option(
        envvar="MCP_GATEWAY_URL",
        help="The running gateway.",
        show_default="that of --config, or http://localhost:3000",
    ),
]
Key = Annotated[
    str | None, typer.Option("--key", "--token", envvar="MCP_GATEWAY_KEY", help="Your key or token.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Limit = Annotated[int, typer.Option(min=1, help="The most to show.")]


@dataclass(frozen=True)
class Connection:
    config: Path | None
    url: str | None
    key: str | None

    @property
    def config_file(self) -> Path:
        return self.config or DEFAULT_CONFIG
