"""Every page, in the order of the navigation."""

from gateway.console.pages import (
    access,
    activity,
    audit,
    budgets,
    connections,
    decisions,
    keys,
    labels,
    memories,
    people,
    slack,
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
    *labels.PAGES,
    *budgets.PAGES,
    *memories.PAGES,
    *audit.PAGES,
    *connections.PAGES,
    *access.PAGES,
    *slack.PAGES,
)
