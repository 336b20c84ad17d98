"""From a file to settings that no longer depend on where the gateway was started."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from gateway.settings.auth import OAuth
from gateway.settings.document import beside, read_document
from gateway.settings.model import Server, Settings
from gateway.settings.tools import ToolsetSettings

_SQLITE = "sqlite:///"


def load_settings(file: Path, environment: Mapping[str, str], files: set[Path] | None = None) -> Settings:
    """`files` gets those that `${file:PATH}` names."""
    settings = read_document(file, Settings, environment, files=files)
    home = file.absolute().parent
    upstreams = {
        name: replace(upstream, cwd=home) if upstream.command and not upstream.cwd else upstream
        for name, upstream in settings.upstreams.items()
    }
    scheme, _, place = settings.store.partition("://")
    store = f"{scheme.lower()}://{place}"
    if store.startswith(_SQLITE):
        store = f"{_SQLITE}{beside(file, store.removeprefix(_SQLITE))}"
    if embeddings := settings.memory.embeddings:
        folder = beside(file, embeddings.model)
        if folder.is_dir() or embeddings.model.startswith((".", "/", "~")):
            memory = replace(settings.memory, embeddings=replace(embeddings, model=str(folder)))
            settings = replace(settings, memory=memory)
    return replace(settings, upstreams=upstreams, store=store)


def load_server(file: Path, environment: Mapping[str, str]) -> Server:
    """For a command that only has to find the gateway, and so does not need its secrets."""
    return read_document(file, Server, environment, only=("server",))


def load_oauth(file: Path, environment: Mapping[str, str]) -> OAuth:
    """Likewise."""
    return read_document(file, OAuth, environment, only=("auth", "oauth"))


def load_toolsets(file: Path, environment: Mapping[str, str]) -> dict[str, ToolsetSettings]:
    """Likewise."""
    return read_document(file, dict[str, ToolsetSettings], environment, only=("toolsets",))
