"""The routes that need nothing but the store, for commands that work with no gateway running."""

from gateway.activity.index import ActivityIndex
from gateway.activity.routes import activity_routes
from gateway.api.routes import Route
from gateway.auth.keys import Keys
from gateway.auth.routes import auth_routes
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.memory.entries import Entries
from gateway.memory.index import MemoryIndex
from gateway.memory.memories import Memories
from gateway.memory.routes import memory_routes
from gateway.search.index import SearchIndex
from gateway.settings.model import Settings
from gateway.store.contract import Store


def store_routes(settings: Settings, store: Store, clock: Clock, background: Background) -> list[Route]:
    entries = Entries(store, clock)
    memories = Memories(
        settings.memory, entries, MemoryIndex(entries, SearchIndex(None), store, clock), clock
    )
    keys = Keys(store, clock, background)
    activity = activity_routes(store, ActivityIndex(store, clock), clock)
    return [*auth_routes(keys), *activity, *memory_routes(memories, clock)]
