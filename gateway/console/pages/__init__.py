"""Every page, in the order of the navigation."""

from gateway.console.pages import activity, decisions, keys, memories, trust, upstreams, webhooks

PAGES = (
    *decisions.PAGES,
    *activity.PAGES,
    *upstreams.PAGES,
    *keys.PAGES,
    *webhooks.PAGES,
    *trust.PAGES,
    *memories.PAGES,
)
