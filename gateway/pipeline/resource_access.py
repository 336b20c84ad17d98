"""Who may read a resource, and hear of its updates."""

from msgspec import Struct

from gateway.base.principal import Principal
from gateway.policy.current import CurrentPolicy
from gateway.policy.plan import Subject
from gateway.protocol.call import Notify
from gateway.protocol.endpoint import Endpoint
from gateway.protocol.fields import fields_of, read
from gateway.protocol.messages import Notification


def may_read(
    policy: CurrentPolicy, principal: Principal, upstream: str, uri: str, shown_by: tuple[Subject, ...]
) -> bool:
    """Unless a rule decides, whoever may use a tool may read its page."""
    plan = policy.rulebook.plan
    verdict = plan(Subject("resources", uri, upstream, listed=False), principal).verdict({})
    if verdict.effect == "allow" or verdict.rule is not None:
        return verdict.effect == "allow"
    return any(plan(tool, principal).usable for tool in shown_by)


class Page(Struct, frozen=True):
    """Of an MCP App."""

    uri: str
    exposed: str
    tools: tuple[Subject, ...]


class ReadableUpdates(Struct, frozen=True):
    """Policy may change under a subscription, and an update may name a part of the resource that it denies.
    Those for one listener are equal, so an update that fits two of its subscriptions is still sent once."""

    policy: CurrentPolicy
    endpoint: Endpoint
    upstream: str
    principal: Principal
    notify: Notify
    page: Page | None

    def __call__(self, notification: Notification) -> None:
        if not self.endpoint.serves(self.upstream):  # since a reload
            return
        uri = read(notification.params.get("uri"), str)
        page = self.page if self.page and self.page.uri == uri else None
        if uri is None or may_read(
            self.policy, self.principal, self.upstream, uri, page.tools if page else ()
        ):
            params = notification.params | fields_of(uri=page.exposed if page else None)
            self.notify(Notification(notification.method, params))
