"""TLS for the gateway's own requests."""

import ssl
from pathlib import Path

from gateway.settings.document import ConfigError


def trusting(ca: Path | None, key: str, *, and_system: bool = False) -> ssl.SSLContext:
    """A client context that trusts `ca`, or without one the system. `key` is the setting's name."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"{key}: cannot use {ca}: {reason}") from None
    if and_system:
        context.load_default_certs()
    return context
