"""Where a command finds the gateway."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_CONFIG = Path("gateway.yaml")
DEFAULT_URL = "http://localhost:3000"


@dataclass(frozen=True)
class GatewayAccess:
    config: Path | None
    url: str | None
    key: str | None
    on_store: bool = False  # whether it can do without a running one
