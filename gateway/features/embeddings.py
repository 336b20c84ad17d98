"""The model that memory and toolsets search by meaning with, if one is configured."""

import asyncio
from typing import TYPE_CHECKING

from gateway.settings.document import ConfigError
from gateway.settings.model import Settings

if TYPE_CHECKING:
    from gateway.search.embeddings import Embedder


async def load_embedder(settings: Settings) -> "Embedder | None":
    is_used = settings.memory.enabled or any(
        each.discovery == "search" for each in settings.toolsets.values()
    )
    if settings.memory.embeddings is None or not is_used:
        return None
    try:
        from gateway.search.embeddings import Embedder
    except ImportError:
        raise ConfigError('memory.embeddings needs an extra: pip install ".[semantic]"') from None
    try:
        return await asyncio.to_thread(Embedder, settings.memory.embeddings.model)
    except ValueError as error:
        raise ConfigError(f"memory.embeddings.model: {error}") from None
