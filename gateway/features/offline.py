"""The routes that need nothing but the store, for commands that work with no gateway running."""

from gateway.activity.index import ActivityIndex
from gateway.activity.routes import activity_routes
from gateway.api.routes import Route
from gateway.audit.log import AuditLog
from gateway.audit.routes import audit_routes
from gateway.auth.directory import Directory
from gateway.auth.people_routes import people_routes
from gateway.auth.routes import auth_routes
from gateway.auth.verifiers.static_tokens import StaticTokenVerifier
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.sealing import Fingerprints
from gateway.memory.entries import MemoryStore
from gateway.memory.index import MemoryIndex
from gateway.memory.memories import Memories
from gateway.memory.routes import memory_routes
from gateway.search.index import SearchIndex
from gateway.settings.model import Settings
from gateway.store.contract import Store


def store_routes(settings: Settings, store: Store, clock: Clock, background: Background) -> list[Route]:
    entries = MemoryStore(store, clock)
    memories = Memories(
        settings.memory, entries, MemoryIndex(entries, SearchIndex(None), store, clock), clock
    )
    audit = AuditLog(settings.audit.retention, store, clock)
    directory = Directory(audit, store, clock, background)
    directory.people.use(settings.auth, StaticTokenVerifier(settings.auth.tokens, Fingerprints(b"")).holders)
    activity = activity_routes(store, ActivityIndex(store, clock), clock)
    return [
        *auth_routes(directory.keys, directory.identities),
        *people_routes(directory, clock),
        *audit_routes(audit, clock),
        *activity,
        *memory_routes(memories, None, clock),
    ]
