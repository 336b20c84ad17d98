"""Tells clients of changes: modern ones through the SDK's bus, legacy ones session by session."""

from contextlib import suppress

from mcp.server.subscriptions import InMemorySubscriptionBus
from mcp.shared.subscriptions import PromptsListChanged, ResourceUpdated, ToolsListChanged

BUS = InMemorySubscriptionBus()
SUBSCRIBERS = {}  # (uri, session id): session


def session_id(context):
    return context.request.headers.get("mcp-session-id") if context.request else None


async def tools_changed(talk):
    await BUS.publish(ToolsListChanged())
    if not talk.modern:
        await talk.session.send_tool_list_changed()


async def prompts_changed(talk):
    await BUS.publish(PromptsListChanged())
    if not talk.modern:
        await talk.session.send_prompt_list_changed()


async def resource_updated(uri):
    await BUS.publish(ResourceUpdated(uri))
    for (subscribed, _), session in list(SUBSCRIBERS.items()):
        if subscribed == uri:
            with suppress(Exception):  # its session has ended
                await session.send_resource_updated(uri)
