"""Every page, in the order of the navigation."""

from gateway.console.pages import (
    access,
    activity,
    audit,
    connections,
    decisions,
    keys,
    memories,
    people,
    tool_changes,
    trust,
    upstreams,
    webhooks,
)

PAGES = (
    *decisions.PAGES,
    *activity.PAGES,
    *upstreams.PAGES,
    *tool_changes.PAGES,
    *people.PAGES,
    *keys.PAGES,
    *webhooks.PAGES,
    *trust.PAGES,
    *memories.PAGES,
    *audit.PAGES,
    *connections.PAGES,
    *access.PAGES,
)
