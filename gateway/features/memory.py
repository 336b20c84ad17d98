"""Memory that follows a user across sessions and agents."""

from typing import TYPE_CHECKING

from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.policy import PolicyFeature
from gateway.memory.entries import CHANGES, CHANGES_KEPT_SECONDS, MemoryStore
from gateway.memory.index import MemoryIndex
from gateway.memory.memories import Memories
from gateway.memory.routes import memory_routes
from gateway.memory.tools import GUIDANCE, memory_tools
from gateway.search.index import SearchIndex

if TYPE_CHECKING:
    from gateway.search.embeddings import Embedder


async def open_memory(core: Core, policy: PolicyFeature, embedder: "Embedder | None") -> Feature:
    settings, store, clock = core.settings.memory, core.store, core.clock
    trim = core.housekeeping(lambda: store.trim(CHANGES, before=clock.now() - CHANGES_KEPT_SECONDS))
    if not settings.enabled:
        return Feature(jobs=[trim])
    entries = MemoryStore(store, clock)
    index = MemoryIndex(entries, SearchIndex(embedder), store, clock)
    core.stack.push_async_callback(index.close)
    core.stack.callback(await index.open())
    core.rollbacks.noticed.connect(index.forget)
    memories = Memories(settings, entries, index, clock)
    tools = memory_tools(memories, policy.labels)
    return Feature(
        routes=memory_routes(memories, policy.labels, clock),
        tools=tools,
        instructions=[
            lambda caller: GUIDANCE if tools[0].is_listed(caller, policy.current.rulebook) else None
        ],
        jobs=[trim],
    )
